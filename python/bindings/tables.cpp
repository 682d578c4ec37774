#include "plait/tables/tables.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "plait/backend/backend.h"
#include "plait/core/check.h"
#include "plait/tables/gradient_norm.h"
#include "plait/tables/settings.h"
#include "plait/tables/sharding/rank_group.h"
#include "waiting.h"

namespace plait::python {
namespace {

using tables::Table;

/// Dropping a table waits for its storage, whose holder may be waiting for the GIL.
struct HeldTable {
  explicit HeldTable(Table table) : held(std::make_unique<Table>(std::move(table))) {
    const NamedDevice where = parse_device(interruptibly([&] { return held->device(); }));
    if (where.device != Device::cpu) gpu = where.gpu;
  }
  HeldTable(HeldTable&&) = default;
  ~HeldTable() {
    const WithoutGil released;
    held.reset();
  }

  std::unique_ptr<Table> held;
  std::optional<int> gpu;
};

tables::Bags bags_from(Arguments& a) {
  return {a.of_any_type("ids"), a.of_any_type("offsets"), a.of_any_type("weights"),
          a.choice<tables::Pooling>("mode", {"sum", "mean"})};
}

/// A method whose tensors come by name, and whose `prepare` gives what to run without the GIL. `stream` is the address
/// of the caller's stream, if any tensor is on a GPU.
template <class Prepare>
void define_call(nb::class_<HeldTable>& type, const char* name, Prepare prepare) {
  const auto call = [=](HeldTable& self, const nb::dict& values, nb::handle to_dlpack, int threads,
                        std::optional<uintptr_t> stream) {
    std::optional<int> gpu;
    Arguments a(values, to_dlpack, self.gpu ? &gpu : nullptr);
    const auto run = prepare(*self.held, a);
    Stream where{threads, gpu.value_or(0)};
    if (stream) where.cuda = reinterpret_cast<void*>(*stream);  // NOLINT(performance-no-int-to-ptr)
    interruptibly([&] { run(where); });
  };
  type.def(name, call, nb::arg(), nb::arg(), nb::arg(), nb::arg().none() = nb::none());
}

template <class Result, class... Args>
auto unlocked(Result (Table::*method)(Args...) const) {
  return
      [=](const HeldTable& self, Args... args) { return interruptibly([&] { return (*self.held.*method)(args...); }); };
}

template <class Result, class... Args>
auto unlocked(Result (Table::*method)(Args...)) {
  return [=](HeldTable& self, Args... args) { return interruptibly([&] { return (*self.held.*method)(args...); }); };
}

/// Bytes, shape and type.
using DenseParts = std::tuple<nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig>, std::vector<int64_t>, std::string>;

std::vector<Table*> tables_in(const std::vector<HeldTable*>& given) {
  std::vector<Table*> all(given.size());
  std::ranges::transform(given, all.begin(), [](const HeldTable* table) { return table->held.get(); });
  return all;
}

void save_tables(const std::filesystem::path& folder, const std::vector<HeldTable*>& given, const std::string& note,
                 const std::map<std::string, DenseParts>& tensors, bool incremental) {
  tables::Extras extras{note};
  for (const auto& [name, parts] : tensors) {
    extras.tensors[name] = {parse_any_dtype(std::get<2>(parts)), std::get<1>(parts), std::get<0>(parts).data()};
  }
  interruptibly([&] { tables::save(folder, tables_in(given), extras, incremental); });
}

nb::dict tensors_in(const tables::Extras& extras) {
  nb::dict tensors;
  for (const auto& [name, tensor] : extras.tensors) {
    int64_t bytes = bit_width(tensor.dtype) / 8;
    for (const int64_t extent : tensor.shape) bytes *= extent;
    tensors[name.c_str()] = nb::make_tuple(as_bytes(const_cast<void*>(tensor.data), bytes, tensor.owner), tensor.shape,
                                           to_string(tensor.dtype));
  }
  return tensors;
}

void load_tables(const std::filesystem::path& folder, const std::vector<HeldTable*>& given, std::optional<int64_t> step,
                 const nb::callable& take_extras, bool rows_only) {
  const auto hand_over = [&](const tables::Extras& extras) {
    const nb::gil_scoped_acquire held;
    take_extras(extras.note, tensors_in(extras));
  };
  interruptibly([&] { tables::load(folder, tables_in(given), step, hand_over, rows_only); });
}

/// Takes this rank's place at the start of a call that the other ranks make, so that they all raise its error.
void fail_table_call(comm::Communicator& comm, const std::string& cause, nb::handle error) {
  const bool is_type = nb::isinstance(error, PyExc_TypeError);
  const bool is_value = nb::isinstance(error, PyExc_ValueError);
  const auto fail_again = [&](tables::CallReport&) {
    require<InvalidType>(!is_type, cause);
    require<InvalidArgument>(!is_value, cause);
    fail<Error>(cause);
  };
  interruptibly([&] { tables::RankGroup(&comm).agree([] { return std::string(); }, fail_again); });
}

}  // namespace

void bind_tables(nb::module_& module) {
  using tables::Storage;
  nb::class_<Storage>(module, "Storage")
      .def(
          "__init__",
          [](Storage* place, std::optional<int64_t> memory, std::optional<std::filesystem::path> disk,
             std::optional<int64_t> device_memory) { new (place) Storage({memory, std::move(disk), device_memory}); },
          nb::arg().none(), nb::arg().none(), nb::arg().none());

  nb::class_<HeldTable> table(module, "Table");
  table
      .def(
          "__init__",
          [](HeldTable* place, std::string_view json, const Storage& storage, comm::Communicator* comm,
             const std::string& device) {
            const tables::Options options = tables::options_from(Json::parse(json));
            new (place) HeldTable(interruptibly([&] { return Table(options, {storage, comm, device}); }));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::keep_alive<1, 4>())
      .def_static(
          "load",
          [](const std::filesystem::path& folder, const Storage& storage, comm::Communicator* comm,
             const std::string& device, std::optional<int64_t> step, std::optional<std::string> name,
             std::optional<std::string_view> sharding, bool rows_only) {
            tables::LoadOptions options{.step = step, .name = std::move(name), .rows_only = rows_only};
            if (sharding) options.sharding = tables::sharding_named(*sharding);
            return HeldTable(interruptibly([&] { return Table::load(folder, {storage, comm, device}, options); }));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
          nb::arg(), nb::keep_alive<0, 3>())
      .def("step",
           [](HeldTable& self, float scale, int threads) { interruptibly([&] { self.held->step(scale, {threads}); }); })
      .def("sweep",
           [](HeldTable& self, int threads) { return interruptibly([&] { return self.held->sweep({threads}); }); })
      .def("has_gradients",
           [](const HeldTable& self) { return interruptibly([&] { return tables::has_gradients(*self.held); }); })
      .def("squared_gradient_norm",
           [](const HeldTable& self, int threads) {
             return interruptibly([&] { return tables::squared_gradient_norm(*self.held, {threads}); });
           })
      .def("zero_grad", unlocked(&Table::zero_grad))
      .def("clear", unlocked(&Table::clear))
      .def("size", unlocked(&Table::size))
      .def("steps", unlocked(&Table::steps))
      .def("lr", unlocked(&Table::lr))
      .def("set_lr", unlocked(&Table::set_lr))
      .def("admit_after", [](const HeldTable& self) { return unlocked(&Table::options)(self).admit_after; })
      .def("set_admit_after", unlocked(&Table::set_admit_after), nb::arg().none())
      .def("options", [](const HeldTable& self) { return tables::to_json(unlocked(&Table::options)(self)).text(); })
      .def("stats",
           [](const HeldTable& self) {
             const tables::Stats s = unlocked(&Table::stats)(self);
             return std::vector{s.rows,         s.rows_in_memory, s.rows_on_disk, s.unadmitted, s.capacity,
                                s.memory_bytes, s.disk_bytes,     s.index_bytes,  s.hits,       s.misses,
                                s.prefetched,   s.admissions,     s.evictions};
           })
      .def("device", unlocked(&Table::device))
      .def("device_stats",
           [](const HeldTable& self) {
             const tables::DeviceStats s = unlocked(&Table::device_stats)(self);
             return std::vector{s.rows, s.memory_bytes, s.fetched, s.prefetched};
           })
      .def("export", [](const HeldTable& self) {
        const auto all = std::make_shared<tables::Exported>(unlocked(&Table::export_rows)(self));
        return nb::make_tuple(as_bytes(all->ids.data(), std::ssize(all->ids) * int64_t{sizeof(int64_t)}, all),
                              as_bytes(all->rows.data(), std::ssize(all->rows) * int64_t{sizeof(float)}, all));
      });

  define_call(table, "lookup", [](Table& self, Arguments& a) {
    const tables::Lookup call{bags_from(a), a["out"], a.value_or("train", true), a.of_any_type("timestamps"),
                              a["found"]};
    return [&self, call](Stream stream) { self.lookup(call, stream); };
  });
  define_call(table, "accumulate", [](Table& self, Arguments& a) {
    const tables::Gradient call{bags_from(a), a.of_any_type("grads"), a["found"], a.value_or("scale", 1.0F)};
    return [&self, call](Stream stream) { self.accumulate(call, stream); };
  });
  define_call(table, "prefetch", [](Table& self, Arguments& a) {
    return [&self, ids = a.of_any_type("ids")](Stream stream) { self.prefetch(ids, stream); };
  });
  define_call(table, "assign", [](Table& self, Arguments& a) {
    return [&self, ids = a.of_any_type("ids"), rows = a.of_any_type("rows")](Stream stream) {
      self.assign(ids, rows, stream);
    };
  });
  module.def("load_extras", [](const std::filesystem::path& folder) {
    const tables::Extras extras = interruptibly([&] { return tables::load_extras(folder); });
    return nb::make_tuple(extras.note, tensors_in(extras));
  });
  module.def("fail_table_call", fail_table_call);
  module.def("save_tables", save_tables);
  module.def("load_tables", load_tables, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg("rows_only") = false);
}

}  // namespace plait::python
