#include "scheduler/policy.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

namespace stanchion::scheduler {
namespace {

constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();
// TRAIL lets a request be preempted only in this first share of its predicted length.
constexpr double kTrailShare = 0.8;

}  // namespace

void PooledHistory::learn(std::int32_t length) {
  if (recent_.size() == capacity_) {
    sorted_.erase(std::lower_bound(sorted_.begin(), sorted_.end(), recent_.front()));
    recent_.pop_front();
  }
  recent_.push_back(length);
  sorted_.insert(std::upper_bound(sorted_.begin(), sorted_.end(), length), length);
}

void PooledHistory::predict(std::int64_t generated, std::vector<double>& lengths) const {
  lengths.clear();
  if (sorted_.empty() && generated < first_guess_) lengths.push_back(first_guess_);
  const auto longer = std::upper_bound(sorted_.begin(), sorted_.end(), generated);
  const std::size_t count = sorted_.end() - longer, taken = std::min(count, samples_);
  for (std::size_t k = 0; k < taken; ++k)
    lengths.push_back(longer[(2 * k + 1) * count / (2 * taken)]);
}

double Guard::at(double arrival) {
  latest_ = arrival;
  return reading_ + (arrival - origin_) / seconds_;
}

void Guard::observe(double service_seconds) {
  if (share_ == 0) return;
  reading_ = at(latest_);
  origin_ = latest_;
  count_ = std::min(count_ + 1, memory_);
  mean_ += (service_seconds - mean_) / count_;
  seconds_ = std::max(share_ * mean_, 1e-3);
}

bool Policy::learns() const {
  return kind == PolicyKind::sjf || kind == PolicyKind::trail || kind == PolicyKind::sagesched;
}

Rank Policy::rank(std::size_t index, const Request& request, double lateness,
                  std::int64_t generated) {
  if (learns()) predictor.predict(index, generated, lengths);
  const std::int64_t next = generated + refresh_tokens;
  const double age = service_cost(request.input_tokens, generated);
  const auto mean_length = [&] {
    if (lengths.empty()) return 2.0 * generated;
    return std::accumulate(lengths.begin(), lengths.end(), 0.0) / lengths.size();
  };
  switch (kind) {
    case PolicyKind::fcfs:
      return {0, kNever, 0};
    case PolicyKind::mlfq: {
      // Each level's quantum is twice the one before.
      const int level = std::bit_width<std::uint64_t>(generated / refresh_tokens + 1);
      return {static_cast<double>(level), refresh_tokens * ((1LL << level) - 1), kNever};
    }
    case PolicyKind::sjf:
      return {mean_length(), kNever, 0};
    case PolicyKind::trail: {
      const double length = mean_length();
      return {length - generated, next, static_cast<std::int64_t>(kTrailShare * length)};
    }
    case PolicyKind::sagesched: {
      edges.resize(lengths.size());
      Hull hull(edges.data());
      for (auto length = lengths.rbegin(); length != lengths.rend(); ++length) {
        hull.add_sample(service_cost(request.input_tokens, *length), 1);
      }
      return {std::log1p(hull.index_at(age)) + lateness, next, kNever};
    }
    default:
      return {std::log1p(service_cost(request.input_tokens, request.output_tokens) - age), next,
              kNever};
  }
}

}  // namespace stanchion::scheduler
