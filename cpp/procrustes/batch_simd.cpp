// R = UVᵀ for the SVD of each cross-covariance. All is in double, whatever the input.
#include "procrustes/jacobi.hpp"

namespace stanchion::STANCHION_ISA {
namespace {

using procrustes::Batch;
using procrustes::kMostColumns;

// Works on the transposed problem if need be, so that its matrix is no wider than high.
template <class T>
class Solver {
 public:
  Solver(const Batch<T>& batch, std::byte* scratch)
      : batch_(batch),
        is_swapped_(batch.source_width < batch.target_width),
        height_(max(batch.source_width, batch.target_width)),
        width_(min(batch.source_width, batch.target_width)),
        matrix_{reinterpret_cast<Lanes*>(scratch), height_, width_},
        product_(matrix_[width_] + kOverhang),
        rows_(product_ + height_ * width_) {
    // What `add_products` reads past the edges must not be slow, denormal litter.
    clear(matrix_.data, rows_ + kStep * (height_ + width_) + kOverhang - matrix_.data);
  }

  bool solve(std::size_t first) {
    cross_covariance(first);
    const bool is_in_range = load_scaled();
    orthogonalise(matrix_, sizeof(T) == 4 ? 1e-8 : 2e-15);
    normalise();
    clear(product_, height_ * width_);
    const int step = height_ + width_;
    const Lanes *u = matrix_.data, *v = u + height_;
    const int rows = batch_.source_width, columns = batch_.target_width;
    add_products(is_swapped_ ? v : u, step, is_swapped_ ? u : v, step, width_, rows, columns,
                 product_);
    for (std::size_t lane = 0; lane < kProblems && first + lane < batch_.count; ++lane) {
      T* map = batch_.maps + (first + lane) * rows * columns;
      for (int k = 0; k < rows * columns; ++k) map[k] = product_[k][lane];
    }
    return is_in_range;
  }

 private:
  static constexpr int kStep = 8, kOverhang = 4;

  static void clear(Lanes* lanes, std::size_t count) {
    for (std::size_t k = 0; k < count; ++k) lanes[k] = Lanes{};
  }

  void cross_covariance(std::size_t first) {
    const T *wide[kProblems], *narrow[kProblems];
    for (int lane = 0; lane < kProblems; ++lane) {
      const std::size_t row = min(first + lane, batch_.count - 1) * batch_.rows;
      wide[lane] = (is_swapped_ ? batch_.target : batch_.source) + row * height_;
      narrow[lane] = (is_swapped_ ? batch_.source : batch_.target) + row * width_;
    }
    clear(product_, height_ * width_);
    Lanes *left = rows_, *right = rows_ + kStep * width_;
    for (std::size_t row = 0; row < batch_.rows; row += kStep) {
      const int depth = min<std::size_t>(kStep, batch_.rows - row);
      gather(narrow, row * width_, depth * width_, left);
      gather(wide, row * height_, depth * height_, right);
      add_products(left, width_, right, height_, depth, width_, height_, product_);
    }
  }

  bool load_scaled() {
    Lanes largest{}, zeros{};  // until they meet infinity or NaN
    for (int k = 0; k < height_ * width_; ++k) {
      largest = max(largest, magnitude(product_[k]));
      zeros += product_[k] * 0;
    }
    const Lanes usable = largest + zeros > 1e-250 ? (largest < 1e300 ? largest : 0) : 0;
    const Lanes scale = 1 / largest;
    for (int j = 0; j < width_; ++j) {
      for (int row = 0; row < height_; ++row) {
        matrix_[j][row] = usable > 0 ? product_[j * height_ + row] * scale : 0;
      }
      for (int row = 0; row < width_; ++row)
        matrix_[j][height_ + row] = broadcast<double>(row == j);
    }
    return min_lane(usable) > 0;
  }

  // From UΣ to U.
  void normalise() {
    Lanes squares[kMostColumns], least = broadcast(kInfinity), weakest{};
    for (int j = 0; j < width_; ++j) {
      Lanes square{};
      for (int row = 0; row < height_; ++row) square += matrix_[j][row] * matrix_[j][row];
      // With a margin, so that rounding cannot keep a column that was never turned.
      const Lanes scale = square > 2 * kNegligible ? 1 / root(square) : 0;
      for (int row = 0; row < height_; ++row) matrix_[j][row] *= scale;
      weakest = square < least ? broadcast<double>(j) : weakest;
      least = min(least, square);
      squares[j] = square;
    }
    if (min_lane(least) <= 2 * kNegligible) {
      for (int j = 0; j < width_; ++j) {
        for (int lane = 0; lane < kProblems; ++lane) {
          if (squares[j][lane] <= 2 * kNegligible) complete(matrix_, j, lane);
        }
      }
    }
    if (!batch_.is_proper) return;
    const Lanes sign = determinant(matrix_, product_);  // V is a product of rotations
    for (int j = 0; j < width_; ++j) {
      const Lanes flip = weakest == j ? (sign < 0 ? broadcast(-1.0) : 1) : 1;
      for (int row = 0; row < height_; ++row) matrix_[j][row] *= flip;
    }
  }

  const Batch<T> batch_;
  const bool is_swapped_;
  const int height_, width_;
  const Columns matrix_;
  Lanes *const product_, *const rows_;
};

template <class T>
bool solve_each(const Batch<T>& batch, std::byte* scratch) {
  Solver<T> solver(batch, scratch);
  bool is_in_range = true;
  for (std::size_t first = 0; first < batch.count; first += kProblems) {
    is_in_range &= solver.solve(first);
  }
  return is_in_range;
}

}  // namespace
}  // namespace stanchion::STANCHION_ISA

namespace stanchion::procrustes {

using namespace STANCHION_ISA;

template <>
bool solve_part<kIsa>(const Batch<float>& batch, std::byte* scratch) {
  return solve_each(batch, scratch);
}

template <>
bool solve_part<kIsa>(const Batch<double>& batch, std::byte* scratch) {
  return solve_each(batch, scratch);
}

}  // namespace stanchion::procrustes
