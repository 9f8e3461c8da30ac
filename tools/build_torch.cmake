# Runs upstream's build in SOURCE with PYTHON, and leaves the wheel in DIST.
cmake_minimum_required(VERSION 3.20)
find_program(NINJA NAMES ninja ninja-build)
if(NOT NINJA)
  message(FATAL_ERROR "ninja is not on PATH. Install it: pip install ninja")
endif()

file(READ "${SOURCE}/.flexfork-version" version)
set(ENV{CMAKE_GENERATOR} Ninja)
set(ENV{PYTORCH_BUILD_VERSION} "${version}")
set(ENV{PYTORCH_BUILD_NUMBER} 1)  # a higher one would add ".post"

# Upstream's build asks for Triton only if told to, as its release scripts do.
# ROCm and XPU builds have Tritons of their own.
set(extra "$ENV{PYTORCH_EXTRA_INSTALL_REQUIREMENTS}")
set(triton_file "${SOURCE}/.ci/docker/triton_version.txt")
if(NOT (extra MATCHES "triton" OR "$ENV{USE_ROCM}" OR "$ENV{USE_XPU}"))
  if(EXISTS "${triton_file}")
    file(STRINGS "${triton_file}" triton LIMIT_COUNT 1)
    string(REGEX REPLACE "^ *[|]" "" extra "${extra}|triton==${triton}")
    set(ENV{PYTORCH_EXTRA_INSTALL_REQUIREMENTS} "${extra}")
  else()
    message(WARNING "${triton_file} is missing, so the wheel will not require Triton. "
                    "Name one in PYTORCH_EXTRA_INSTALL_REQUIREMENTS.")
  endif()
endif()

execute_process(
  COMMAND "${PYTHON}" -m build --wheel --no-isolation --outdir "${DIST}" "${SOURCE}"
  WORKING_DIRECTORY "${SOURCE}/.."
  COMMAND_ERROR_IS_FATAL ANY)
