// How the simulator ranks requests. stanchion.serve.scheduling.Scheduler is the same `sagesched`.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "scheduler/hull.hpp"

namespace stanchion::scheduler {

enum class PolicyKind { fcfs, mlfq, sjf, trail, sagesched, oracle };

struct Request {
  double arrival;
  std::int64_t input_tokens, output_tokens;
};

struct Predictor {
  // Likely output lengths above `generated`, in rising order; perhaps none.
  std::function<void(std::size_t request, std::int64_t generated, std::vector<double>&)> predict;
  std::function<void(std::size_t request)> learn;
};

// The lengths of the last requests to finish, whatever their prompts.
class PooledHistory {
 public:
  PooledHistory(std::size_t capacity, std::size_t samples, double first_guess)
      : capacity_(capacity), samples_(samples), first_guess_(first_guess) {}

  void learn(std::int32_t length);
  void predict(std::int64_t generated, std::vector<double>& lengths) const;

 private:
  const std::size_t capacity_, samples_;
  const double first_guess_;
  std::deque<std::int32_t> recent_;
  std::vector<std::int32_t> sorted_;
};

struct Rank {
  double key;                      // the lowest is served first
  std::int64_t refresh_at;         // generated tokens
  std::int64_t preemptible_until;  // the same
};

// A clock that gains 1 in `seconds`. With a `share`, those follow the mean service time.
class Guard {
 public:
  Guard(double seconds, double share, std::int64_t memory)
      : seconds_(seconds), share_(share), memory_(memory) {}

  double at(double arrival);
  void observe(double service_seconds);

 private:
  double seconds_;  // infinite for no guard
  double share_;
  std::int64_t memory_, count_ = 0;
  double origin_ = 0, reading_ = 0, latest_ = 0, mean_ = 0;
};

struct Policy {
  PolicyKind kind;
  std::int64_t refresh_tokens;
  Guard guard;
  double margin;  // by which a waiting request's key must be lower, to displace another
  Predictor predictor;

  bool learns() const;
  // `lateness` is the guard's reading at the request's arrival.
  Rank rank(std::size_t index, const Request& request, double lateness, std::int64_t generated);

  std::vector<double> lengths{};
  std::vector<Edge> edges{};
};

}  // namespace stanchion::scheduler
