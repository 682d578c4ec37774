#include "plait/generate/engine/probe.h"

#include "plait/core/check.h"
#include "plait/generate/checkpoint/checkpoint.h"

namespace plait {

Probe::Probe(const std::filesystem::path& checkpoint, const GeneratorOptions& options, bool streams_layers)
    : list_{streams_layers}, reader_(checkpoint, options, &list_), source_(Checkpoint(checkpoint).open_tensors()) {
  for (const ListedMatrix& matrix : list_.matrices) indices_.emplace(matrix.packed.data, std::ssize(indices_));
}

void Probe::run(std::span<const Window> windows, std::span<float> logits, Watcher watcher) {
  const auto watch = [&](int64_t index, const MatmulArgs& args) {
    watcher(index, args.x, args.out, [&](const TensorView& noise) { multiply(list_.matrices[index], args, noise); });
  };
  reader_.read_in_one_step(windows, logits, [&](const MatmulArgs& args) {
    int64_t index = indices_.at(args.weights.data);
    if (args.groups.empty() && args.x.shape[0] > 0) watch(index, args);
    for (int64_t first = 0; const int64_t rows : args.groups) {
      MatmulArgs own = args;
      own.groups = {};
      own.x = args.x.slice(0, first, rows);
      own.out = args.out.slice(0, first, rows);
      if (rows > 0) watch(index, own);
      first += rows;
      ++index;
    }
  });
}

void Probe::multiply(const ListedMatrix& matrix, MatmulArgs args, const TensorView& noise) {
  const Backend& backend = host_backend();
  args.weights = matrix.packed;
  if (!matrix.is_loaded) {
    args.weights.data = ensure_capacity<std::byte>(weights_, backend.packed_bytes(args.weights));
    matrix.stored.pack(backend, *source_, args.weights, staging_);
  }
  if (noise) {
    require(noise.shape[0] == args.x.shape[0] && noise.width() == matrix.stored.outputs(),
            "the noise must have a row for each token, and a column for each output");
    // A gated layer's two biases lie end to end.
    for (int64_t row = 0; args.bias && row < noise.shape[0]; ++row)
      std::transform(noise.floats(row), noise.floats(row) + noise.width(), args.bias.floats(), noise.floats(row),
                     std::plus());
    args.bias = noise.split_last(args.weights.outputs);
  }
  backend.matmul(args);
}

}  // namespace plait
