// Plain CUDA with a planted bug. It checks no error and never waits, so only the simulator's check
// at exit can fail it.

__global__ void Fill(float* values) { values[threadIdx.x] = 1; }

int main() {
  float* values = nullptr;
  cudaSetDevice(1);
  cudaMalloc(&values, 32 * sizeof(float));
  cudaSetDevice(0);
  Fill<<<1, 32>>>(values);  // The bug: cuda:0 is current, and the memory is cuda:1's.
}
