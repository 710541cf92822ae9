/* CMake builds this to learn whether nvcc, its host compiler and its runtime work together. */
static __global__ void probe(float *value)
{
    *value *= 2;
}

int main(void)
{
    probe<<<1, 1>>>(0);
    return cudaDeviceSynchronize();
}
