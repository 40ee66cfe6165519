_target_: tasks.toy.Net
width: 16
dropout: 0.1
