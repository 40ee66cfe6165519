"""What a checkpoint holds, and how it is written, kept and read.

``contents`` decides what is saved and restores it. ``io`` writes and reads single files, and ``sharded``
folders. ``manager`` keeps a run's last, best and numbered checkpoints.
"""
