package member

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/txn"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

func TestASlowLoginIsLoggedWithoutItsToken(t *testing.T) {
	core, logs := observer.New(zap.WarnLevel)
	login := &pb.InternalRaftRequest{Authenticate: &pb.InternalAuthenticateRequest{Name: "root", SimpleToken: "secret"}}
	txn.WarnOfExpensiveRequest(zap.New(filterCore{core, new(atomic.Bool)}), 0, time.Now().Add(-time.Second), &pb.InternalRaftStringer{Request: login}, nil, nil)

	require.Equal(t, 1, logs.Len())
	fields := logs.All()[0].ContextMap()
	require.Equal(t, "authenticate", fields["request"])
	require.Contains(t, fields, "took")
	require.NoError(t, CheckRedaction())
}
