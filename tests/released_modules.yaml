# The modules of version 0.1.0, by package.
trainer.tasks: batches classification extras language_model
trainer.tasks.data: cache corpus decoding files idx image_folder labelled labelled_text labels pixels splits
  tables text vocabulary
trainer.tasks.models: cnn gpt huggingface resnet timm
trainer.app: building cli cluster coercion data_setup environment gpus help importing initial_weights job
  launching loader loggers meeting optimizing optuna_study outcome output overrides processes recipe record
  report report_page resuming run_folder run_length settings sweep targets training using yaml_files
trainer.app.planning: choosing entry forecast machine
trainer.blocks: _auto _averaging _layerwise _sparse _spellings _stacks _tensors _wrapping clip ema
  gradient_merge
trainer.blocks.a_sync: runtime server tables workers
trainer.blocks.amp: masters runtime scaler
trainer.blocks.compile: runtime seams
trainer.blocks.dgc: exchange rules selection
trainer.blocks.fp16_allreduce: runtime wire
trainer.blocks.lamb: optimizer
trainer.blocks.lars: optimizer
trainer.blocks.localsgd: runtime
trainer.blocks.recompute: contents estimating inputs layers rewind runtime sizes tallies
trainer.blocks.recompute.planner: budgeted heap kernels operations outside_writes plain_paths plan planning
  seams search shapes standins steps stores tape timeline trace tracing untouched values
trainer.blocks.sharding: gradients layers lockstep passes seams states units weights
trainer.chain: block chain costs lazy optimizers patterns problems randomness ranks resolve runtime service
  shards stopwatch turns window
trainer.engine: assembly block_state boundary checkpoint_io continuation drift files hook_state module_state
  optimizer_state param_groups precision processes rehearsal replicas saved_state schedules sharded_files
  sharded_saving snapshot split_state stepping storable stored strategy writer
trainer.engine.data: evaluation fingerprint indexed lanes order resumable streams
trainer.engine.running: divergence history history_logger policy progress shelf signals supervisor
trainer.engine.seams: exact_epoch exact_loops free_loops loops own_batches results supervision trainer
