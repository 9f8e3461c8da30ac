# Runs upstream's build in SOURCE with PYTHON, and leaves the wheel in DIST.
find_program(NINJA NAMES ninja ninja-build)
if(NOT NINJA)
  message(FATAL_ERROR "ninja is not on PATH. Install it: pip install ninja")
endif()

file(READ "${SOURCE}/.flexfork-version" version)
set(ENV{CMAKE_GENERATOR} Ninja)
set(ENV{PYTORCH_BUILD_VERSION} "${version}")
set(ENV{PYTORCH_BUILD_NUMBER} 1)  # a higher one would add ".post"
execute_process(
  COMMAND "${PYTHON}" -m build --wheel --no-isolation --outdir "${DIST}" "${SOURCE}"
  WORKING_DIRECTORY "${SOURCE}/.."
  COMMAND_ERROR_IS_FATAL ANY)
