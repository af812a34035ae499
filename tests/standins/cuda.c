/* Stands in for libcuda.so.1. Like the driver's, it starts only where it can open NVIDIA's devices. */
#include <fcntl.h>

enum { NO_DEVICE = 100 };

int cuInit(unsigned flags) { return open("/dev/nvidiactl", O_RDWR) < 0 ? NO_DEVICE : 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
