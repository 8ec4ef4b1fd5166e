// Small kernels for testing the shim itself. Each is run by its name, sound or with its one fault.
#include <cstdio>
#include <map>
#include <string>
#include <vector>

#include "memory.h"

using namespace mf::gpu;

namespace {

constexpr int kBlocks = 2, kThreads = 64;

struct Job {
  float* out;
  uint64_t* tickets;
  float* parts;
  bool faulty;
};

// Each sound kernel leaves 1 in `out`.
const std::map<std::string, void (*)(Job)> kKernels = {
    {"missing-barrier",
     [](Job job) {
       if (threadIdx.x == 0) shared<float>() = 1.f;
       if (!job.faulty) __syncthreads();
       if (threadIdx.x == kWarp && blockIdx.x == 0) *job.out = shared<float>();
     }},
    {"shuffle-for-a-barrier",
     [](Job job) {
       if (threadIdx.x == 0) shared<float>() = 1.f;
       if (job.faulty) __shfl_xor_sync(kAllLanes, 0.f, 1);
       else __syncwarp();
       if (threadIdx.x == 1 && blockIdx.x == 0) *job.out = shared<float>();
     }},
    {"two-blocks-on-one-cell",
     [](Job job) {
       __syncthreads();
       if (threadIdx.x == 0 && (job.faulty || blockIdx.x == 0)) *job.out = 1.f;
       __syncthreads();
     }},
    {"missing-fence",
     [](Job job) {
       if (threadIdx.x != 0) return;
       job.parts[blockIdx.x] = 0.5f;
       if (count_releasing(job.tickets) != kBlocks - 1) return;
       if (!job.faulty) __threadfence();
       *job.out = job.parts[0] + job.parts[1];
     }},
    {"past-shared-memory",
     [](Job job) {
       float* cells = shared<float[kThreads]>();
       cells[threadIdx.x + job.faulty] = 1.f;
       if (threadIdx.x + blockIdx.x == 0) *job.out = cells[0];
     }},
    {"unset-shared-memory",
     [](Job job) {
       if (threadIdx.x != 0) return;
       if (!job.faulty) shared<float>() = 0.f;
       if (blockIdx.x == 0) *job.out = shared<float>() + 1.f;
     }},
    {"return-before-a-barrier",
     [](Job job) {
       if (job.faulty && threadIdx.x == 5) return;
       __syncthreads();
       if (threadIdx.x + blockIdx.x == 0) *job.out = 1.f;
     }},
    {"two-barriers-for-one",
     [](Job job) {
       if (job.faulty && threadIdx.x == 5) return __syncthreads();
       __syncthreads();
       if (threadIdx.x + blockIdx.x == 0) *job.out = 1.f;
     }},
    {"misaligned-vector",
     [](Job job) {
       if (threadIdx.x + blockIdx.x == 0)
         *job.out = Vector<float>::load(job.parts + job.faulty).decode()[0] + 1;
     }},
};

}  // namespace

int main(int, char** arguments) {
  std::vector<float> out(1), parts(8);
  std::vector<uint64_t> tickets(1);
  Job job{out.data(), tickets.data(), parts.data(), std::string(arguments[2]) == "faulty"};
  launch(kKernels.at(arguments[1]), Queue{}, kBlocks, 1, kThreads, job);
  printf("result %g\n", fabs(out[0]));
}
