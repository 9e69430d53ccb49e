// The cost of serving a request, and its Gittins index by a lower convex hull.
//
// All is constexpr, which lets the CUDA kernel call it too.
#pragma once

#include <cstddef>

namespace stanchion::scheduler {

constexpr double service_cost(double input_tokens, double output_tokens) {
  return output_tokens * (output_tokens / 2 + input_tokens);
}

// An edge of the hull: expected work, and the probability mass that finishes within it.
struct Edge {
  double work, mass;
};

// Walks from the largest cost down. The edge that starts at the current age is the cheapest way
// forward from there, so its slope is the index. Work and mass are only ever added, so no digits
// cancel.
class Hull {
 public:
  // `edges` has room for one per sample.
  constexpr explicit Hull(Edge* edges) : bottom_(edges), top_(edges) {}

  // Costs must not rise from one call to the next, nor lie above an age that was asked for.
  constexpr void add_sample(double cost, double weight) {
    if (weight == 0) return;
    if (survivors_ > 0) {
      descend_to(cost);
      *top_++ = first_;
    }
    first_ = {0, weight};
    survivors_ += weight;
    position_ = cost;
  }

  // All samples above `age` must have been added. With none, the index is the age.
  constexpr double index_at(double age) {
    if (survivors_ == 0) return age;
    descend_to(age);
    return first_.work / first_.mass;
  }

 private:
  constexpr void descend_to(double age) {
    first_.work += survivors_ * (position_ - age);
    position_ = age;
    while (top_ != bottom_ && first_.work * top_[-1].mass >= top_[-1].work * first_.mass) {
      --top_;
      first_ = {first_.work + top_->work, first_.mass + top_->mass};
    }
  }

  Edge *bottom_, *top_;
  Edge first_{};
  double survivors_ = 0, position_ = 0;
};

}  // namespace stanchion::scheduler
