# Sets PLAIT_JSON_INCLUDE: nlohmann/json from the system, else from the Python build requirement of that name.
find_path(PLAIT_JSON_INCLUDE nlohmann/json.hpp)
if(NOT PLAIT_JSON_INCLUDE)
  find_package(Python COMPONENTS Interpreter QUIET)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import nlohmann_json; print(nlohmann_json.__path__[0])"
    OUTPUT_VARIABLE json_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(PLAIT_JSON_INCLUDE nlohmann/json.hpp PATHS "${json_package}/include" NO_CMAKE_FIND_ROOT_PATH)
endif()
if(NOT PLAIT_JSON_INCLUDE)
  message(FATAL_ERROR "nlohmann/json was not found. Run `apt-get install nlohmann-json3-dev` or `pip install nlohmann-json`.")
endif()
