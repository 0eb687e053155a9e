"""Python runs this in each process that a test starts. Collecting garbage is half the time of importing torch."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
