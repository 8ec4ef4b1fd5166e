// Work that a CUDA graph does only now and then. The host's schedule is not replayed, so a kernel keeps it,
// and opens a conditional node when the work is due.
#include "group.h"

namespace mf::gpu {

#if !defined(MF_EMULATED) && CUDART_VERSION >= 12040

namespace {

struct Tick {
  Schedule schedule;
  cudaGraphConditionalHandle is_due;
};

MF_KERNEL(64) schedule_kernel(const __grid_constant__ Tick tick) {
  const Schedule& schedule = tick.schedule;
  const int64_t *due = schedule.table + 1, last = due[schedule.dues - 1];
  int64_t pass = schedule.passes + ++schedule.table[0];
  bool is_due = pass > last && (pass - last) % (last - due[schedule.dues - 2]) == 0;
  for (int64_t i = 0; pass <= last && i < schedule.dues; ++i) is_due |= pass == due[i];
  cudaGraphSetConditional(tick.is_due, is_due);
}

// CUDA 13 gave three calls an argument for the data of edges, of which there is none here.
#if CUDART_VERSION >= 13000
#define MF_NO_EDGE_DATA nullptr,
#else
#define MF_NO_EDGE_DATA
#endif

struct Capture {
  cudaGraph_t graph;
  const cudaGraphNode_t* last;
  size_t count;

  explicit Capture(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &last, MF_NO_EDGE_DATA & count),
          "read a capture");
  }
};

}  // namespace

void* begin_scheduled(Queue queue, const Schedule& schedule) {
  auto stream = static_cast<cudaStream_t>(queue.stream);
  cudaGraphNodeParams node{cudaGraphNodeTypeConditional};
  node.conditional.type = cudaGraphCondTypeIf, node.conditional.size = 1;
  check(cudaGraphConditionalHandleCreate(&node.conditional.handle, Capture(stream).graph),
        "make a condition");
  launch(schedule_kernel, queue, 1, 1, 1, Tick{schedule, node.conditional.handle});

  Capture capture(stream);
  cudaGraphNode_t added;
  check(cudaGraphAddNode(&added, capture.graph, capture.last, MF_NO_EDGE_DATA capture.count, &node),
        "add a node");
  check(cudaStreamUpdateCaptureDependencies(stream, &added, MF_NO_EDGE_DATA 1,
                                            cudaStreamSetCaptureDependencies),
        "continue a capture");
  cudaStream_t body;
  check(cudaStreamCreateWithFlags(&body, cudaStreamNonBlocking), "make a stream");
  check(cudaStreamBeginCaptureToGraph(body, node.conditional.phGraph_out[0], nullptr, nullptr, 0,
                                      cudaStreamCaptureModeRelaxed),
        "begin a capture");
  return body;
}

// The stream is never destroyed: torch's allocator knows the body's memory by it, and must give that to no
// other.
void end_scheduled(void* body) {
  cudaGraph_t graph;
  check(cudaStreamEndCapture(static_cast<cudaStream_t>(body), &graph), "end a capture");
}

#else

void* begin_scheduled(Queue, const Schedule&) { return nullptr; }
void end_scheduled(void*) {}

#endif

}  // namespace mf::gpu
