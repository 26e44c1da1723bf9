# Defines freebench::Eigen, ::Boost, ::json and ::yaml. They come from the build's Python packages, or else from the system.
find_program(Python_EXECUTABLE python3)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')" OUTPUT_VARIABLE packages)
list(TRANSFORM packages APPEND /cmeel.prefix OUTPUT_VARIABLE prefixes)
list(TRANSFORM packages APPEND /nlohmann_json)
list(APPEND prefixes ${packages})

function(freebench_find_headers name header)
  # Not cached: pip's build environment is another one each time.
  find_path(folder ${header} HINTS ${prefixes} PATH_SUFFIXES include include/eigen3 eigen3 NO_CACHE)
  if(NOT folder)
    message(FATAL_ERROR "freebench needs ${header}. Install its libraries with one of\n"
                        "  pip install cmeel-eigen cmeel-boost cmeel-yaml-cpp nlohmann-json\n"
                        "  apt-get install libeigen3-dev libboost-dev libyaml-cpp-dev nlohmann-json3-dev\n"
                        "  conda install -c conda-forge eigen libboost-devel yaml-cpp nlohmann_json")
  endif()
  add_library(freebench::${name} INTERFACE IMPORTED)
  target_include_directories(freebench::${name} INTERFACE ${folder})
endfunction()
freebench_find_headers(Eigen Eigen/Core)
freebench_find_headers(Boost boost/hana.hpp)
freebench_find_headers(json nlohmann/json.hpp)
freebench_find_headers(yaml yaml-cpp/yaml.h)

if(FREEBENCH_YAML_ARCHIVE)
  set(YAML_LIBRARY ${FREEBENCH_YAML_ARCHIVE})
else()
  find_library(YAML_LIBRARY yaml-cpp HINTS ${prefixes} PATH_SUFFIXES lib lib64 NO_CACHE REQUIRED)
endif()
target_link_libraries(freebench::yaml INTERFACE ${YAML_LIBRARY})
