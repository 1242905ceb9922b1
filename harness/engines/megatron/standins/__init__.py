"""For the devices, streams and kernels that the library asks for and ranks lack."""
