"""The generation loop: requests, the scheduler, the prefix cache, sampling and streaming."""
