#include "edit/solver.hpp"

#include <algorithm>
#include <cmath>

#include "edit/tile.hpp"
#include "runtime/thread_pool.hpp"

namespace stanchion::edit {
namespace {

// Up to this many keys, a pass is bound by memory, and so shares its reads with the updates.
constexpr int kFewKeys = 16;

// Its strips are dealt to this many tasks, each with its own partial products. The number is fixed
// so that the sums do not depend on the thread count.
constexpr int kSweepTasks = 16;

// Keys that share a pass. The plan's own work grows with the square of this.
constexpr int kMaxKeys = 128;

// For more keys a task takes whole columns: so many that the keys are fetched once for four tiles.
constexpr int kTaskColumns = 4 * kTileColumns;

// Below this many entries, a pass takes less time than waking a thread.
constexpr std::size_t kEntriesPerThread = 1 << 17;

int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }

template <class T>
int padded(int keys) {
  return keys == 1 ? 1 : round_up(keys, kKeyGroup<T>);
}

int workers_for(std::size_t entries) { return entries < kEntriesPerThread ? 1 : num_threads(); }

// Strip i starts at its diagonal, so it is shorter than the one before by its height.
template <class T>
std::size_t entries_before(std::size_t strip, std::size_t columns) {
  return kTileRows<T> * (strip * columns - kTileRows<T> * (strip * (strip - 1) / 2));
}

std::vector<double> squared_diagonal(const double* matrix, std::size_t size, int length) {
  std::vector<double> squares(length);
  for (std::size_t i = 0; i < size; ++i) {
    squares[i] = matrix[i * size + i] * matrix[i * size + i];
    if (!std::isnormal(squares[i])) throw Rejected(Rejected::overflow, i);
  }
  return squares;
}

}  // namespace

template <class T>
Solver<T>::Solver(const double* inverse_factor, int in_features, int out_features)
    : in_features_(in_features),
      out_features_(out_features),
      width_(round_up(in_features, kTileRows<T>)),
      columns_(width_ + round_up(out_features, kTileColumns)),
      entries_(reinterpret_cast<T*>(memory_.reserve(entry_count() * sizeof(T)))),
      plan_{squared_diagonal(inverse_factor, in_features, columns_)} {
  std::fill_n(entries_, entry_count(), T{0});
  for (int column = 0; column < in_features; ++column) {
    const double* source = inverse_factor + static_cast<std::size_t>(column) * in_features;
    for (int row = 0; row <= column; ++row) {
      const T entry = static_cast<T>(source[row] / source[column]);
      if (!std::isfinite(entry)) throw Rejected(Rejected::overflow, column);
      tile(row / kTileRows<T>, column)[row % kTileRows<T>] = entry;
    }
  }
}

template <class T>
std::size_t Solver<T>::entry_count() const {
  return entries_before<T>(strips(), columns_);
}

template <class T>
T* Solver<T>::tile(int strip, int column) const {
  return entries_ + entries_before<T>(strip, columns_) +
         (column - strip * kTileRows<T>)*kTileRows<T>;
}

template <class T>
void Solver<T>::edit(const double* keys, const double* targets, std::size_t count, double weight) {
  if (count == 0) return;
  if (count <= kMaxKeys) return edit_block(keys, targets, static_cast<int>(count), weight, 0);

  // A later block can be rejected, or interrupted, after earlier ones were made.
  Scratch backup;
  T* old_entries = reinterpret_cast<T*>(backup.reserve(entry_count() * sizeof(T)));
  parallel_for(strips(), workers_for(entry_count()), [&](std::size_t strip, int) {
    const std::size_t first = entries_before<T>(strip, columns_);
    std::copy(entries_ + first, entries_ + entries_before<T>(strip + 1, columns_),
              old_entries + first);
  });
  Plan<T> old_plan = plan_;
  try {
    for (std::size_t row = 0; row < count; row += kMaxKeys) {
      const int block = static_cast<int>(std::min<std::size_t>(kMaxKeys, count - row));
      edit_block(keys + row * in_features_, targets + row * out_features_, block, weight, row);
    }
  } catch (...) {
    std::copy_n(old_entries, entry_count(), entries_);
    plan_ = std::move(old_plan);
    throw;
  }
}

template <class T>
void Solver<T>::edit_block(const double* keys, const double* targets, int count, double weight,
                           std::size_t first_row) {
  const int stride = padded<T>(count);
  std::vector<double> products =
      count <= kFewKeys ? sweep(keys, count) : multiply_block(keys, count);
  for (int k = 0; k < count; ++k) {
    for (int output = 0; output < out_features_; ++output) {
      products[(width_ + output) * stride + k] -= targets[k * out_features_ + output];
    }
  }
  Plan<T> plan = plan_edits<T>(plan_.s, std::move(products), count, weight, first_row);
  poll_interrupt();  // or a Ctrl-C during the pass would be raised with the edit made
  plan_ = std::move(plan);
}

template <class T>
std::vector<double> Solver<T>::sweep(const double* keys, int count) {
  // Nothing may throw while the plan is half carried out, so all memory is taken first.
  const int tasks = count == 0 ? strips() : std::min(kSweepTasks, strips());
  const int stride = padded<T>(count), size = count * columns_, waiting = plan_.count;
  std::vector<double> products(stride * columns_);
  T* partial = reinterpret_cast<T*>(partial_products_.reserve(sizeof(T) * tasks * size));
  const auto update = dispatch([]<Isa isa> { return &Tile<isa, T>::update; });
  const auto multiply = dispatch([]<Isa isa> { return &Tile<isa, T>::multiply_few; });

  // Each pass starts where the last one ended, with the strips that are still in the cache.
  backwards_ = !backwards_;
  const auto run_task = [&](std::size_t turn, int) {
    const std::size_t task = backwards_ ? tasks - 1 - turn : turn;
    T* own = partial + task * size;
    std::fill_n(own, size, T{0});
    for (int strip = static_cast<int>(task); strip < strips(); strip += tasks) {
      const int row = strip * kTileRows<T>, rows = std::min(kTileRows<T>, in_features_ - row);
      alignas(64) T sums[kMaxKeys * kTileRows<T>], key_entries[kFewKeys * kTileRows<T>];
      std::fill_n(sums, waiting * kTileRows<T>, T{0});
      for (int k = 0; k < count; ++k) {
        T* to = key_entries + k * kTileRows<T>;
        std::fill(std::copy_n(keys + k * in_features_ + row, rows, to), to + kTileRows<T>, T{0});
      }
      for (int column = row; column < columns_; column += kTileColumns) {
        T* entries = tile(strip, column);
        Prefetch ahead{column + kTileColumns < columns_ ? entries + kTileEntries<T> : nullptr};
        const Update<T>* updates = plan_.updates.data() + column / kTileColumns * waiting;
        update({entries, updates, waiting, sums, column < width_}, ahead);
        multiply(entries, key_entries, count, own + column * count, ahead);
      }
    }
  };
  parallel_for(tasks, workers_for(entry_count() * (count + waiting)), run_task, Interrupts::wait);
  plan_.count = 0;

  for (int task = 0; task < tasks; ++task) {
    for (int first = 0; first < columns_; first += kTileColumns) {
      for (int k = 0; k < count; ++k, partial += kTileColumns) {
        for (int i = 0; i < kTileColumns; ++i) products[(first + i) * stride + k] += partial[i];
      }
    }
  }
  return products;
}

template <class T>
std::vector<double> Solver<T>::multiply_block(const double* keys, int count) {
  if (plan_.count > 0) sweep(nullptr, 0);
  const int stride = padded<T>(count);
  std::vector<T> key_entries(width_ * stride);
  for (int row = 0; row < in_features_; ++row) {
    for (int k = 0; k < count; ++k) {
      key_entries[row * stride + k] = static_cast<T>(keys[k * in_features_ + row]);
    }
  }
  std::vector<double> products(columns_ * stride);
  const auto multiply = dispatch([]<Isa isa> { return &Tile<isa, T>::multiply_many; });
  const int tasks = round_up(columns_, kTaskColumns) / kTaskColumns;
  parallel_for(tasks, workers_for(entry_count() * stride), [&](std::size_t turn, int) {
    const int first = (tasks - 1 - turn) * kTaskColumns;  // the longest columns first
    const int end = std::min(first + kTaskColumns, columns_);
    const auto first_tile = [&](int strip) -> const T* {
      const int column = std::max(first, strip * kTileRows<T>);
      return strip < strips() && column < end ? tile(strip, column) : nullptr;
    };
    for (int strip = 0; first_tile(strip); ++strip) {
      const int row = strip * kTileRows<T>;
      for (int column = std::max(first, row); column < end; column += kTileColumns) {
        const T* entries = tile(strip, column);
        const bool is_last = column + kTileColumns == end;
        Prefetch ahead{is_last ? first_tile(strip + 1) : entries + kTileEntries<T>};
        multiply(entries, &key_entries[row * stride], stride, &products[column * stride], ahead);
      }
    }
  });
  return products;
}

template <class T>
void Solver<T>::read_delta(T* delta) {
  if (plan_.count > 0) sweep(nullptr, 0);
  const std::size_t entries = static_cast<std::size_t>(in_features_) * out_features_;
  parallel_for(out_features_, workers_for(entries), [&](std::size_t output, int) {
    for (int row = 0; row < in_features_; row += kTileRows<T>) {
      const int rows = std::min(kTileRows<T>, in_features_ - row);
      std::copy_n(tile(row / kTileRows<T>, width_ + output), rows,
                  delta + output * in_features_ + row);
    }
  });
}

template <class T>
void Solver<T>::write_sum(const float* base, float* total, bool is_transposed) {
  if (plan_.count > 0) sweep(nullptr, 0);
  const std::size_t inputs = in_features_, outputs = out_features_;
  parallel_for(strips(), workers_for(inputs * outputs), [&](std::size_t strip, int) {
    const std::size_t top = strip * kTileRows<T>,
                      rows = std::min<std::size_t>(kTileRows<T>, inputs - top);
    for (std::size_t left = 0; left < outputs; left += kTileColumns) {
      const std::size_t columns = std::min<std::size_t>(kTileColumns, outputs - left);
      const T* entries = tile(strip, width_ + left);
      const auto add = [&](std::size_t row, std::size_t column, std::size_t at) {
        total[at] = static_cast<float>(base[at] + entries[column * kTileRows<T> + row]);
      };
      for (std::size_t i = 0; is_transposed && i < rows; ++i) {
        for (std::size_t j = 0; j < columns; ++j) add(i, j, (top + i) * outputs + left + j);
      }
      for (std::size_t j = 0; !is_transposed && j < columns; ++j) {
        for (std::size_t i = 0; i < rows; ++i) add(i, j, (left + j) * inputs + top + i);
      }
    }
  });
}

template class Solver<float>;
template class Solver<double>;

}  // namespace stanchion::edit
