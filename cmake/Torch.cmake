# Defines freebench::torch, and TORCH_VERSION, TORCH_BUILD_NAME, TORCH_INCLUDE, TORCH_LIB and TORCH_PYTHON_LIB.
# It asks the interpreter, because find_package(Torch) fails for a CUDA wheel on a machine with no toolkit.

# pip hides the user's packages from a build through PYTHONPATH. The build must fit the user's torch, so look there first.
foreach(flag -E -B)
  execute_process(COMMAND ${Python_EXECUTABLE} ${flag} ${CMAKE_CURRENT_LIST_DIR}/torch_probe.py ${FREEBENCH_TORCH}
                  OUTPUT_VARIABLE probe ERROR_VARIABLE probe_error RESULT_VARIABLE probe_failed)
  if(NOT probe_failed)
    set(TORCH_PYTHON_FLAG ${flag})
    break()
  endif()
endforeach()
if(probe_failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no usable torch. Install torch 2.11 or newer, or name another "
                      "interpreter with -DPython_EXECUTABLE.\n${probe_error}")
endif()
list(POP_FRONT probe TORCH_VERSION TORCH_BUILD_NAME TORCH_INCLUDE TORCH_LIB TORCH_PYTHON_LIB)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "freebench needs torch 2.11 or newer, and ${Python_EXECUTABLE} has ${TORCH_VERSION}.")
endif()
message(STATUS "Building for torch ${TORCH_VERSION} in ${TORCH_LIB}")

configure_file(${CMAKE_CURRENT_LIST_DIR}/TorchTarget.cmake.in freebenchTorch.cmake @ONLY)
include(${PROJECT_BINARY_DIR}/freebenchTorch.cmake)
