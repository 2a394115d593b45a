# Unless `variable` names a folder that holds `header`, looks for one within a Python package.
function(kvx_find_in_python variable package folder header)
  if(NOT Python_EXECUTABLE OR EXISTS "${${variable}}/${header}")
    return()
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations, sep=';')"
    OUTPUT_VARIABLE roots OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  foreach(root IN LISTS roots)
    if(EXISTS "${root}/${folder}/${header}")
      set(${variable} "${root}/${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
endfunction()
