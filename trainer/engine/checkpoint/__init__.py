"""What a checkpoint holds, and how it is written, kept and read.

``contents`` decides what is saved and restores it, with the help of ``optimizers`` and ``ranks``. ``io`` is
Lightning's plugin, which writes and reads a single file, and ``sharded`` does the same for a folder. Both
build on ``files``. ``manager`` keeps a run's last, best and numbered checkpoints.
"""
