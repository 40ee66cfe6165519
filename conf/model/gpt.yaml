_target_: trainer.tasks.models.gpt.GPT
vocab_size: from_data
context: from_data
layers: 4
width: 128
heads: 4
dropout: 0.0
rotary: true  # false uses only GPT-2's learned position embeddings
