#include "bindings.h"

NB_MODULE(_native, module) {
  module.doc() = "Plait's C++ library. Private: use the plait package.";
  module.attr("__version__") = PLAIT_VERSION;
  // A generator that is still alive when Python exits is no fault.
  nanobind::set_leak_warnings(false);
  plait::python::bind_core(module);
  plait::python::bind_backend(module);
  plait::python::bind_ops(module);
  plait::python::bind_comm(module);
  plait::python::bind_parallel(module);
  plait::python::bind_tables(module);
  plait::python::bind_ranking(module);
  plait::python::bind_grammars(module);
  plait::python::bind_checkpoint(module);
  plait::python::bind_generate(module);
  plait::python::bind_predictions(module);
  plait::python::bind_tokenizers(module);
}
