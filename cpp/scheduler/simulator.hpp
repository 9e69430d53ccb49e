// An LLM server, step by step: continuous batching, chunked prefill and a budget of KV memory.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "scheduler/policy.hpp"

namespace stanchion::scheduler {

struct Server {
  // Seconds for a step of n tokens, in which decoding requests read K cached tokens and prefill
  // chunks compare P pairs of tokens: max(a + b n, c + d n) + e K + f P, and g K more if there
  // is any prefill.
  std::array<double, 7> step;
  // Seconds to read all experts, and the share of them that a token uses.
  std::array<double, 2> experts;
  std::int64_t kv_tokens, slots, step_tokens;  // slots <= step_tokens
  std::int64_t lookahead;  // the first of this many waiting requests that fits is admitted
  bool swaps;              // or else an evicted request is recomputed
  double swap_seconds;     // per token, each way
};

// Each has a place per request.
struct Timeline {
  double *first_token, *last_token;
  std::int64_t* preemptions;
};

struct Totals {
  std::int64_t steps = 0, computed_tokens = 0, peak_kv_tokens = 0;
};

// Requests are in order of arrival, have at least one token in and out, and each fits alone.
Totals simulate(std::span<const Request> requests, const Server& server, Policy& policy,
                const Timeline& timeline);

}  // namespace stanchion::scheduler
