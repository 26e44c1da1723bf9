# cmake -S . -B build -DCMAKE_PREFIX_PATH=<where freebench was installed> && cmake --build build && build/example
cmake_minimum_required(VERSION 3.22)
project(example LANGUAGES CXX)

find_package(freebench REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE freebench::freebench)  # which brings the libtorch that it was built for
