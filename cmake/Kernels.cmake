# One object per instruction set; see Note [One source, several instruction sets] in compare/kernels/lanes.h.
file(GLOB kernel_sources CONFIGURE_DEPENDS compare/kernels/*.cpp)
function(freebench_add_kernels variant)
  set(target freebench_kernels_${variant})
  add_library(${target} OBJECT ${kernel_sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE freebench::Eigen)
  target_compile_definitions(${target} PRIVATE Eigen=Eigen_${variant} FREEBENCH_VARIANT=${variant}
                             FREEBENCH_KERNEL_TABLE=${variant}_kernels)
  # GCC warns about the deliberately undefined registers in its own AVX-512 header.
  target_compile_options(${target} PRIVATE -O3 -Wno-ignored-attributes -Wno-uninitialized
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> ${ARGN})
  target_link_libraries(freebench_engine PUBLIC $<TARGET_OBJECTS:${target}>)
  add_dependencies(freebench_engine ${target})
endfunction()

freebench_add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT FREEBENCH_THREAD_SANITIZER)  # one variant has the races of all
  target_compile_definitions(freebench_engine PRIVATE FREEBENCH_X86_KERNELS)
  # Eigen 3.4 fails to notice F16C under GCC.
  freebench_add_kernels(avx2 -mavx2 -mfma -mf16c -DEIGEN_HAS_FP16_C)
  freebench_add_kernels(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c -DEIGEN_HAS_FP16_C
                        -mprefer-vector-width=512)
endif()
