# Builds the patched torch from a PyTorch checkout, or from upstream's wheel. See docs/building.md.
cmake_minimum_required(VERSION 3.20)
project(flexfork LANGUAGES NONE)

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

set(PYTORCH_SOURCE_DIR "" CACHE PATH "A PyTorch checkout at a base's tag, with its submodules")
set(FLEXFORK_STOCK_WHEEL "" CACHE FILEPATH "The wheel that `repack` patches; downloaded if empty")
set(FLEXFORK_BASE "" CACHE STRING "The release that `repack` downloads; the default base if empty")
set(FLEXFORK_PATCHES "" CACHE STRING "Only these patches and their needs; all if empty")

set(patched_source "${PROJECT_BINARY_DIR}/pytorch")
set(dist "${PROJECT_BINARY_DIR}/dist")
set(flexfork "${Python3_EXECUTABLE}" -m flexfork)
# From here Python finds the package, and the package finds the series.
set(tools "${PROJECT_SOURCE_DIR}/tools")

set(only "")
if(FLEXFORK_PATCHES)
  set(only --only ${FLEXFORK_PATCHES})
endif()

if(PYTORCH_SOURCE_DIR)
  add_custom_target(source
    COMMAND ${flexfork} source "${PYTORCH_SOURCE_DIR}" -o "${patched_source}" ${only}
    WORKING_DIRECTORY "${tools}"
    COMMENT "Patching a copy of ${PYTORCH_SOURCE_DIR}"
    VERBATIM)
  add_custom_target(torch ALL
    COMMAND "${CMAKE_COMMAND}" "-DPYTHON=${Python3_EXECUTABLE}" "-DSOURCE=${patched_source}"
            "-DDIST=${dist}" -P "${tools}/build_torch.cmake"
    COMMENT "Running PyTorch's own build"
    USES_TERMINAL VERBATIM)
  add_dependencies(torch source)
else()
  message(STATUS "PYTORCH_SOURCE_DIR is not set, so the default target is `repack`")
  set(repack_by_default ALL)
endif()

set(repack_options "")
if(FLEXFORK_STOCK_WHEEL)
  list(APPEND repack_options --from "${FLEXFORK_STOCK_WHEEL}")
endif()
if(FLEXFORK_BASE)
  list(APPEND repack_options --base "${FLEXFORK_BASE}")
endif()
add_custom_target(repack ${repack_by_default}
  COMMAND ${flexfork} wheel -o "${dist}" ${repack_options} ${only}
  WORKING_DIRECTORY "${tools}"
  COMMENT "Patching upstream's wheel"
  USES_TERMINAL VERBATIM)

enable_testing()
add_test(NAME suites COMMAND ${flexfork} test ${only} WORKING_DIRECTORY "${tools}")
add_test(NAME series COMMAND ${flexfork} check WORKING_DIRECTORY "${tools}")
set_tests_properties(suites PROPERTIES TIMEOUT 7200)
