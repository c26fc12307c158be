use super::bindings;

bindings! { |a|
    expm => a[0].expm();
    pinv => a[0].pinv();
    kron => a[0].kron(&a[1]);
    cross => a[0].cross(&a[1]);
    trace => a[0].trace();
    diff => a[0].diff(a.get("axis"));
    logcumsumexp => a[0].logcumsumexp(a.get("axis"));
    searchsorted => a[0].searchsorted(&a[1]);
    remainder => a[0].remainder(&a[1]);
    floor_divide => a[0].floor_divide(&a[1]);
    log10 => a[0].log10();
    log_ndtr => a[0].log_ndtr();
    ndtri => a[0].ndtri();
    erfinv => a[0].erfinv();
    i0e => a[0].i0e();
    i1e => a[0].i1e();
}
