// Pulls the rows of three ids towards 1, with memory for only two, and saves them: `tables FOLDER`.

#include <plait/tables/tables.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: tables FOLDER");
  namespace tables = plait::tables;
  using plait::DType;
  using plait::TensorView;
  const std::filesystem::path folder = argv[1];

  const tables::Storage storage({.memory = 64, .disk = folder / "rows"});
  tables::Table table({.dim = 4, .optimizer = tables::Adagrad{.lr = 0.5}}, {.storage = storage});
  std::array<float, 4> row{};
  const TensorView view = TensorView::contiguous(row.data(), DType::f32, {1, 4});
  for (int step = 0; step < 300; ++step) {
    int64_t id = int64_t{step % 3} << 40;
    const tables::Bags bags{.ids = TensorView::contiguous(&id, DType::int64, {1})};
    table.lookup({.bags = bags, .out = view});
    for (float& value : row) value -= 1;
    table.accumulate({.bags = bags, .grads = view});
    table.step();
  }
  table.save(folder / "checkpoint");

  const auto [ids, rows] = tables::Table::load(folder / "checkpoint").export_rows();
  for (size_t i = 0; i < ids.size(); ++i) std::cout << ids[i] << ": " << rows[4 * i] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
