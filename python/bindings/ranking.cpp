// The fused scoring and top-k behind `plait.rec`.

#include <algorithm>

#include "bindings.h"
#include "gil.h"
#include "plait/backend/backend.h"
#include "plait/core/check.h"

namespace plait::python {
namespace {

template <class Element, size_t kRank>
using DenseArray = nb::ndarray<Element, nb::ndim<kRank>, nb::c_contig, nb::device::cpu>;

template <class Element>
TensorView matrix_view(const DenseArray<Element, 2>& array, DType dtype) {
  return TensorView::contiguous(const_cast<std::remove_const_t<Element>*>(array.data()), dtype,
                                {array.shape_ptr()[0], array.shape_ptr()[1]});
}

/// Items' vectors, packed for scoring.
class ItemMatrix {
 public:
  ItemMatrix(int64_t items, int64_t width) : matrix_{.outputs = items, .inputs = width} {
    require(items > 0 && width > 0, "ItemMatrix: it must not be empty, got ", items, " x ", width);
    memory_ = allocate_host(host_backend().packed_bytes(matrix_));
    matrix_.data = memory_.data();
  }

  void set_rows(int64_t first, const DenseArray<const float, 2>& array, int threads) {
    const TensorView rows = matrix_view(array, DType::f32);
    require(first >= 0 && first % PackedMatrix::kPackAlignment == 0 && first + rows.shape[0] <= matrix_.outputs &&
                rows.shape[1] == matrix_.inputs,
            "ItemMatrix: ", rows.shape[0], " rows of ", rows.shape[1], " do not fit at ", first);
    run(threads, [&] { host_backend().pack({.matrix = matrix_, .first_output = first, .weights = rows}); });
  }

  void top(const DenseArray<const float, 2>& queries, const DenseArray<const float, 1>& biases, int64_t first_item,
           const DenseArray<const int64_t, 1>& excluded, const DenseArray<const int64_t, 1>& offsets,
           const DenseArray<float, 2>& scores, const DenseArray<int64_t, 2>& numbers, int threads) const {
    const TopProductsArgs args{.queries = matrix_view(queries, DType::f32),
                               .items = matrix_,
                               .biases = {biases.data(), biases.size()},
                               .first_item = first_item,
                               .excluded = {excluded.data(), excluded.size()},
                               .excluded_offsets = {offsets.data(), offsets.size()},
                               .scores = matrix_view(scores, DType::f32),
                               .numbers = matrix_view(numbers, DType::int64)};
    const int64_t count = args.queries.shape[0];
    require(args.queries.shape[1] == matrix_.inputs && std::ssize(args.biases) == matrix_.outputs &&
                args.scores.shape[0] == count && args.scores.shape[1] > 0 && args.numbers.shape == args.scores.shape,
            "ItemMatrix: the shapes do not agree");
    require(std::ssize(args.excluded_offsets) == count + 1 && std::ranges::is_sorted(args.excluded_offsets) &&
                args.excluded_offsets.front() >= 0 && args.excluded_offsets.back() <= std::ssize(args.excluded),
            "ItemMatrix: the offsets must ascend within the excluded items, with one more than there are queries");
    run(threads, [&] { host_backend().top_products(args); });
  }

 private:
  static void run(int threads, FunctionRef<void()> body) {
    const WithoutGil released;
    host_backend().run({.threads = threads}, body);
  }

  PackedMatrix matrix_;
  Buffer memory_;
};

}  // namespace

void bind_ranking(nb::module_& module) {
  const auto exact = nb::arg().noconvert();
  nb::class_<ItemMatrix>(module, "ItemMatrix")
      .def(nb::init<int64_t, int64_t>())
      .def("set_rows", &ItemMatrix::set_rows)
      .def("top", &ItemMatrix::top, exact, exact, exact, exact, exact, exact, exact, exact);
}

}  // namespace plait::python
