cmake_minimum_required(VERSION 3.22)
project(freebench VERSION 0.1.0 LANGUAGES CXX)

option(FREEBENCH_DEVELOP "Offer the targets freebench_tests and freebench_bench, and make warnings errors" OFF)
option(FREEBENCH_SANITIZE "With clang: build under ASan and UBSan, and offer the target freebench_fuzz" OFF)
option(FREEBENCH_THREAD_SANITIZER "Build under ThreadSanitizer, for the target freebench_threads" OFF)
# For cmake/make_wheel.py.
set(FREEBENCH_TORCH "" CACHE PATH "An unpacked torch package to build the binding for, in place of the interpreter's")
set(FREEBENCH_YAML_ARCHIVE "" CACHE FILEPATH "A static, position-independent yaml-cpp")
set(FREEBENCH_OTHER_BUILDS "" CACHE PATH "A folder of builds for other torch releases, to install too")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${FREEBENCH_DEVELOP}>:-Werror>)
# GCC 12 raises these on correct uses of std::string.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-stringop-overread>")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
endif()

if(SKBUILD OR FREEBENCH_TORCH)
  set(WITH_BINDING ON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
endif()
if(FREEBENCH_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -DNDEBUG -D_GLIBCXX_ASSERTIONS")
  add_compile_options(-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -Wno-error)
  add_link_options(-fsanitize=address,undefined)
  add_library(OpenMP::OpenMP_CXX INTERFACE IMPORTED)  # none: clang's runtime would clash with the one that torch brings
else()
  find_package(OpenMP REQUIRED)  # at::parallel_for is a template over it
endif()
if(FREEBENCH_THREAD_SANITIZER)
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -g1 -DNDEBUG")
  add_compile_options(-fsanitize=thread -Wno-error)
  add_link_options(-fsanitize=thread)
endif()
include(cmake/Torch.cmake)

# Parsing torch's headers takes most of a build, so the files of each folder are compiled as one.
function(freebench_unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    if(FREEBENCH_THREAD_SANITIZER)  # without the optimiser, parsing is all of it
      cmake_path(RELATIVE_PATH source)
      string(REGEX MATCH "^[a-z]+" group ${source})
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

macro(freebench_embed variable source)
  file(READ ${source} ${variable})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
endmacro()
freebench_embed(RULES_TEXT intercept/rules.yaml)
freebench_embed(ELEMENTS_TEXT compare/elements.h)
freebench_embed(ARGUMENTS_TEXT compare/cuda/arguments.h)
freebench_embed(KERNELS_TEXT compare/cuda/kernels.cu)
configure_file(cmake/rules_text.h.in generated/rules_text.h @ONLY)
configure_file(cmake/cuda_text.h.in generated/cuda_text.h @ONLY)

include(cmake/Rules.cmake)

# The engine's objects go into the shared library, and into the tests, which also reach its private parts.
file(GLOB engine_sources CONFIGURE_DEPENDS intercept/*.cpp compare/*.cpp compare/cuda/*.cpp compare/device/*.cpp
     report/*.cpp config/*.cpp perturb/*.cpp perturb/*/*.cpp grad/*.cpp handlers/*.cpp handlers/*/*.cpp session/*.cpp)
add_library(freebench_engine OBJECT ${engine_sources})
freebench_unite_folders(freebench_engine)
target_link_libraries(freebench_engine PUBLIC freebench_rules freebench::torch freebench::yaml freebench::json
                      OpenMP::OpenMP_CXX)
target_precompile_headers(freebench_engine PRIVATE <ATen/core/Tensor.h> <ATen/core/ivalue.h>)
include(cmake/Kernels.cmake)

add_library(freebench SHARED)
add_library(freebench::freebench ALIAS freebench)
target_link_libraries(freebench PUBLIC freebench::torch PRIVATE $<BUILD_INTERFACE:freebench_engine>
                      INTERFACE $<INSTALL_INTERFACE:freebench::torch_backends>)
target_include_directories(freebench PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(freebench PUBLIC cxx_std_20)

target_link_options(freebench PRIVATE LINKER:--exclude-libs,libyaml-cpp.a)

# A wheel takes only the component "python", and Python has loaded torch by then.
cmake_path(GET YAML_LIBRARY PARENT_PATH yaml_folder)
set_target_properties(freebench PROPERTIES INSTALL_RPATH "$ORIGIN")
if(NOT SKBUILD_STATE STREQUAL "wheel" AND NOT FREEBENCH_TORCH)
  set_property(TARGET freebench APPEND PROPERTY INSTALL_RPATH ${TORCH_LIB} ${yaml_folder})
endif()
install(TARGETS freebench EXPORT freebenchTargets LIBRARY DESTINATION lib)
install(DIRECTORY include/freebench DESTINATION include)
install(EXPORT freebenchTargets NAMESPACE freebench:: DESTINATION lib/cmake/freebench)
install(FILES cmake/freebenchConfig.cmake ${PROJECT_BINARY_DIR}/freebenchTorch.cmake DESTINATION lib/cmake/freebench)
if(WITH_BINDING)
  add_subdirectory(python/binding)
endif()

if(FREEBENCH_DEVELOP)
  add_subdirectory(tests EXCLUDE_FROM_ALL)
  add_subdirectory(bench EXCLUDE_FROM_ALL)
endif()
