// A bad index is reported and replaced, so that nothing is touched out of bounds.
INLINE int checked_index(long index, int limit, global int* cell) {
    if (index >= -(long)limit && index < limit) return index < 0 ? index + limit : index;
    report_fault(cell, index);
    return 0;
}
