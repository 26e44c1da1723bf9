include(${CMAKE_CURRENT_LIST_DIR}/freebenchTorch.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/freebenchTargets.cmake)
