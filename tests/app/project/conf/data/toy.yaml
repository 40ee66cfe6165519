_target_: tasks.toy.Data
size: 24
batch_size: 4
num_workers: 0
noise: 0.1
shuffle: true
