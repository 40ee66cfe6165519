"""Keeps a training pass within a memory budget, by recomputing or offloading single ATen operations.

The model's Python code runs once for each batch, as it would without a budget. The planner works below it, in
a dispatch mode, in four stages:

1. **Trace.** On the first batch, and on any larger one (``shapes``), ``tracing`` makes a dry run of forward
   and backward. From it ``recorder`` builds a ``Trace`` (``trace``): every operation with its inputs, outputs
   and FLOPs, and when each tensor is needed and freed. The dry run uses fake tensors if it can, and otherwise
   real ones whose activations go to disk (``executors``). Afterwards the model's state is restored
   (``model_state``). ``kernels`` measures the memory that kernels use internally, and ``outside_writes``
   finds the tensors that something other than torch writes to.
2. **Search.** ``timeline`` simulates the memory over time for any choice of what to recompute and to offload.
   ``moves`` lists the ways to free one tensor, and ``search`` greedily takes those that lower the peak most
   for their cost, until it is within the budget.
3. **Plan.** ``plan`` turns the choice into a ``Plan``: plain data that the ranks share and a checkpoint
   saves. ``planning`` connects these three stages to the block's settings, and words the refusals.
4. **Execute.** During each real forward pass, ``tape`` follows the plan. In place of a tensor that autograd
   saves, it keeps the call that produced it (``saved_values``) or a copy off the device (``stores``), and
   gets the tensor back when backward asks for it.

``budgeted`` is the block's runtime, which runs these stages. The other modules serve several stages:
``operations`` says what an ATen operation writes and costs, ``mode_sensitive`` handles functions that round
differently under a dispatch mode, ``heap`` returns freed memory to the system, and ``torch_internals`` holds
the private APIs of torch.

Terms that all of these modules use:

- A *value* is what a storage holds from one write to the next. Views of a storage share its value.
- A value is *kept* if it stays on the device from the forward pass until backward needs it.
- A *slot* is one tick of a trace's clock: one operation, or backward's first request for a value.
- An *operation id*, such as ``blocks.0.mlp#0/gelu#0``, names the same operation in every pass.
- The *plain peak* is the peak memory of a pass that recomputes and offloads nothing.
"""
