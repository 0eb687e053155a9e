"""The commands on event logs of any writer. All modules here but `places` import tensorboardX."""
