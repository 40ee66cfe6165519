launcher: auto  # recognises torchrun, srun and a start by hand
address: null  # the host of node 0; null takes it from the launcher
port: null
node_rank: null
timeout: 900  # seconds that a rank waits for another
