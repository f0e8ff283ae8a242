package mirror

import (
	"reflect"

	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
)

// Uncounted is a store whose transactions do not count in mvcc's metrics. Those belong to the
// whole process, and so to a member that is hosted in it.
type Uncounted struct{ mvcc.KV }

func (u Uncounted) Read(mode mvcc.ReadTxMode, trace *traceutil.Trace) mvcc.TxnRead {
	return withoutCounter(u.KV.Read(mode, trace))
}

func (u Uncounted) Write(trace *traceutil.Trace) mvcc.TxnWrite {
	return withoutCounter(u.KV.Write(trace))
}

// withoutCounter takes off the wrapper that counts. Its type is not exported, but its first
// field, the transaction itself, is.
func withoutCounter(counted mvcc.TxnRead) mvcc.TxnWrite {
	return reflect.ValueOf(counted).Elem().Field(0).Interface().(mvcc.TxnWrite)
}
