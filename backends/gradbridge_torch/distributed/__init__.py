"""Jobs of many processes: DDP, FSDP2 and DTensor."""
