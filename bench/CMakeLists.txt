find_package(benchmark REQUIRED)
add_executable(freebench_bench calls.cpp kernels.cpp)
target_link_libraries(freebench_bench PRIVATE freebench_engine benchmark::benchmark_main)
