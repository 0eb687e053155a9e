raise ImportError("torch is hidden from this job, as tensorboardX would spend seconds importing it")
