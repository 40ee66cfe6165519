_target_: tasks.toy.Task
fail_on_rank: null
nan_from: null
