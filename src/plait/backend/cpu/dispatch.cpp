#include "plait/backend/cpu/dispatch.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include <cstdlib>

#include "plait/core/check.h"

// Each is kernels/backend_table.cpp, compiled for one instruction set. A weak one is null if the build left it out.
#define PLAIT_DECLARE_PATH(name)                   \
  namespace name {                                 \
  [[gnu::weak]] extern const HostBackend kBackend; \
  }

namespace plait::cpu {

PLAIT_DECLARE_PATH(generic)
PLAIT_DECLARE_PATH(avx2)
PLAIT_DECLARE_PATH(avx_vnni)
PLAIT_DECLARE_PATH(avx512)
PLAIT_DECLARE_PATH(avx512_vnni)
PLAIT_DECLARE_PATH(avx512_bf16)
PLAIT_DECLARE_PATH(dotprod)
PLAIT_DECLARE_PATH(i8mm)

std::vector<const HostBackend*> runnable_paths() {
  std::vector<const HostBackend*> paths{&generic::kBackend};
  const auto add = [&](const HostBackend* path, bool runs) {
    if (runs && path != nullptr) paths.push_back(path);
  };
#ifdef __x86_64__
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_avx512_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  add(&avx2::kBackend, has_avx2);
  add(&avx_vnni::kBackend, has_avx2 && __builtin_cpu_supports("avxvnni"));
  add(&avx512::kBackend, has_avx512);
  add(&avx512_vnni::kBackend, has_avx512_vnni);
  add(&avx512_bf16::kBackend, has_avx512_vnni && __builtin_cpu_supports("avx512bf16"));
#else
  const bool has_dotprod = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  add(&dotprod::kBackend, has_dotprod);
  add(&i8mm::kBackend, has_dotprod && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0);
#endif
  return paths;
}

const HostBackend& selected_path() {
  const std::vector<const HostBackend*> paths = runnable_paths();
  const char* wanted = std::getenv("PLAIT_ISA");
  if (wanted == nullptr || *wanted == '\0') return *paths.back();
  std::vector<std::string_view> names;
  for (const HostBackend* path : paths) {
    if (path->name == wanted) return *path;
    names.push_back(path->name);
  }
  fail("PLAIT_ISA must be a path that this CPU can run (", join(names), "), got \"", wanted, '"');
}

}  // namespace plait::cpu
