"""The protocol's own time limits, in seconds. The user's `timeout` bounds all other waits."""

WARN_AFTER = 60.0
PATIENCE = 3.0  # How long a rank that leaves stays for its verdict.
HURRY = 1.5  # How long rank 0 waits once a rank has failed: it must write before that rank's exit ends the job.
GRACE = 2.0  # A member waits this much longer than rank 0, which knows better who is to blame.
SILENCE = 10.0  # A round goes on without the ranks that have not answered for so long. After half, the roll is called.
TIME_TO_MERGE = 30.0  # For rank 0, after its own deadline.
TIME_TO_OPEN = 120.0  # Importing tensorboardX may import torch, from a slow file system.
SOON = 0.5  # How far off a round is that somebody wants early.
