"""What runs on the CPU: streams, and the checks of the audio and parameters that go into them."""
