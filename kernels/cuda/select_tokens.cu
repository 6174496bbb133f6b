#include "kernels.h"
#include "launch.h"

namespace duplexrt::cuda {
namespace {

// One block for each row. Each thread scans a strided part of the row, and a tree reduces the threads'
// maxima.
__global__ void find_biased_maxima(const float* logits, std::int64_t row_stride, const float* bias,
                                   int candidate_count, int* tokens) {
  __shared__ float best_scores[kBlockThreads];
  __shared__ int best_tokens[kBlockThreads];
  const float* const row = logits + blockIdx.x * row_stride;
  const int thread = column_index();
  float best_score = -INFINITY;
  int best_token = 0;
#pragma unroll 8
  for (int token = thread; token < candidate_count; token += kBlockThreads) {
    const float score = row[token] + bias[token];
    if (score > best_score) best_score = score, best_token = token;
  }
  best_scores[thread] = best_score;
  best_tokens[thread] = best_token;
  for (int stride = kBlockThreads / 2; stride > 0; stride /= 2) {
    __syncthreads();
    if (thread >= stride) continue;
    const float score = best_scores[thread + stride];
    const int token = best_tokens[thread + stride];
    if (score > best_score || (score == best_score && token < best_token)) {
      best_scores[thread] = best_score = score;
      best_tokens[thread] = best_token = token;
    }
  }
  if (thread == 0) tokens[blockIdx.x] = best_token;
}

}  // namespace

void select_tokens(const float* logits, std::int64_t row_count, std::int64_t row_stride, const float* bias,
                   int candidate_count, int* tokens, cudaStream_t stream) {
  launch_kernel(find_biased_maxima, row_count, kBlockThreads, stream, logits, row_stride, bias,
                candidate_count, tokens);
}

}  // namespace duplexrt::cuda
