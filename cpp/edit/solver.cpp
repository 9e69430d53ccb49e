#include "edit/solver.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "edit/strip.hpp"
#include "runtime/thread_pool.hpp"

namespace stanchion::edit {
namespace {

// Strips are dealt to this many tasks, each with its own partial products. The number is fixed so
// that the sums do not depend on the thread count.
constexpr int kTasks = 16;

// Below this many entries, a pass takes less time than waking a thread.
constexpr std::size_t kEntriesPerThread = 1 << 17;

int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }

int workers_for(std::size_t entries) { return entries < kEntriesPerThread ? 1 : num_threads(); }

// Strip i starts at its diagonal, so it is shorter than the one before by its height.
template <class T>
std::size_t entries_before(std::size_t strip, std::size_t columns) {
  return kStripRows<T> * (strip * columns - kStripRows<T> * (strip * (strip - 1) / 2));
}

}  // namespace

template <class T>
Solver<T>::Solver(const double* inverse_factor, int in_features, int out_features)
    : in_features_(in_features),
      out_features_(out_features),
      width_(round_up(in_features, kStripRows<T>)),
      columns_(width_ + round_up(out_features, kTileColumns)),
      entries_(reinterpret_cast<T*>(memory_.reserve(bytes()))) {
  std::memset(entries_, 0, bytes());
  plan_.s.resize(width_);
  for (int column = 0; column < in_features; ++column) {
    const double* source = inverse_factor + static_cast<std::size_t>(column) * in_features;
    plan_.s[column] = source[column] * source[column];
    for (int row = 0; row <= column; ++row) {
      const int within = row % kStripRows<T>, first_row = row - within;
      const T entry = static_cast<T>(source[row] / source[column]);
      if (!std::isfinite(entry) || !std::isnormal(plan_.s[column])) {
        throw Rejected(Rejected::overflow, column);
      }
      strip(row / kStripRows<T>)[(column - first_row) * kStripRows<T> + within] = entry;
    }
  }
}

template <class T>
int Solver<T>::strips() const {
  return width_ / kStripRows<T>;
}

template <class T>
T* Solver<T>::strip(int index) const {
  return entries_ + entries_before<T>(index, columns_);
}

template <class T>
std::size_t Solver<T>::bytes() const {
  return entries_before<T>(strips(), columns_) * sizeof(T);
}

template <class T>
void Solver<T>::edit(const double* keys, const double* targets, std::size_t count, double weight) {
  if (count == 0) return;
  if (count <= kMaxKeys) return edit_block(keys, targets, static_cast<int>(count), weight, 0);

  // A later block can be rejected, or interrupted, after earlier ones were made.
  Scratch backup;
  T* old_entries = reinterpret_cast<T*>(backup.reserve(bytes()));
  parallel_for(strips(), workers_for(bytes() / sizeof(T)), [&](std::size_t index, int) {
    std::copy(strip(index), strip(index + 1), old_entries + (strip(index) - entries_));
  });
  Plan<T> old_plan = plan_;
  try {
    for (std::size_t row = 0; row < count; row += kMaxKeys) {
      poll_interrupt();
      const int block = static_cast<int>(std::min<std::size_t>(kMaxKeys, count - row));
      edit_block(keys + row * in_features_, targets + row * out_features_, block, weight, row);
    }
  } catch (...) {
    std::memcpy(entries_, old_entries, bytes());
    plan_ = std::move(old_plan);
    throw;
  }
}

template <class T>
void Solver<T>::edit_block(const double* keys, const double* targets, int count, double weight,
                           std::size_t first_row) {
  std::vector<double> products = sweep(keys, count);
  for (int k = 0; k < count; ++k) {
    for (int output = 0; output < out_features_; ++output) {
      products[entry_at(count, k, width_ + output)] -= targets[k * out_features_ + output];
    }
  }
  plan_ = plan_edits<T>(plan_.s, products, columns_, weight, first_row);
}

template <class T>
std::vector<double> Solver<T>::sweep(const double* keys, int count) {
  // Nothing may throw while the plan is half carried out, so all memory is taken first.
  const int tasks = std::min(kTasks, strips());
  const std::size_t size = static_cast<std::size_t>(count) * columns_;
  std::vector<double> products(size);
  T* partial = reinterpret_cast<T*>(partial_products_.reserve(tasks * size * sizeof(T)));
  const auto sweep_strip = dispatch(
      []<Isa isa> { return static_cast<void (*)(const StripWork<T>&)>(&Strip<isa>::sweep); });

  // Each pass starts where the last one ended, with the strips that are still in the cache.
  backwards_ = !backwards_;
  const auto run_task = [&](std::size_t turn, int) {
    const std::size_t task = backwards_ ? tasks - 1 - turn : turn;
    std::fill_n(partial + task * size, size, T{0});
    for (int index = static_cast<int>(task); index < strips(); index += tasks) {
      const int first = index * kStripRows<T>;
      const int rows = std::min(kStripRows<T>, in_features_ - first);
      alignas(64) T key_entries[kMaxKeys * kStripRows<T>];
      for (int k = 0; k < count; ++k) {
        T* to = key_entries + k * kStripRows<T>;
        std::fill(std::copy_n(keys + k * in_features_ + first, rows, to), to + kStripRows<T>, T{0});
      }
      const int updates = plan_.updates;
      sweep_strip({strip(index), columns_ - first, updates, plan_.c.data() + first * updates,
                   plan_.v.data() + first * updates, count, key_entries,
                   partial + task * size + first * count});
    }
  };
  parallel_for(tasks, workers_for(bytes() / sizeof(T) * (count + plan_.updates)), run_task,
               Interrupts::wait);
  plan_.updates = 0;

  parallel_for(count, workers_for(tasks * size), [&](std::size_t part, int) {
    double* to = products.data() + part * columns_;
    for (int task = 0; task < tasks; ++task) {
      const T* from = partial + task * size + part * columns_;
      std::transform(from, from + columns_, to, to, std::plus<double>());
    }
  });
  return products;
}

template <class T>
void Solver<T>::read_delta(T* delta) {
  if (plan_.updates > 0) sweep(nullptr, 0);
  const std::size_t entries = static_cast<std::size_t>(in_features_) * out_features_;
  parallel_for(out_features_, workers_for(entries), [&](std::size_t output, int) {
    for (int first = 0; first < in_features_; first += kStripRows<T>) {
      const T* from = strip(first / kStripRows<T>) + (width_ - first + output) * kStripRows<T>;
      const int rows = std::min(kStripRows<T>, in_features_ - first);
      std::copy_n(from, rows, delta + output * in_features_ + first);
    }
  });
}

template class Solver<float>;
template class Solver<double>;

}  // namespace stanchion::edit
