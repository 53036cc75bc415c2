/* Before spectra.h, this has it take a frame at a time on any target, in a sixteenth of the memory
 * that it must otherwise be given for the widest vectors. */

#define ONE_FRAME
