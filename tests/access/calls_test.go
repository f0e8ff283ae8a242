package access

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
)

func verdictOf[T any](_ T, err error) string {
	if err != nil && !errors.Is(err, io.EOF) {
		return err.Error()
	}
	return allowed
}

// firstOf is the verdict on the first reply of a stream.
func firstOf[T any](stream grpc.ServerStreamingClient[T], err error) string {
	if err != nil {
		return err.Error()
	}
	return verdictOf(stream.Recv())
}

// verdictsOnEachKindOfCall makes a call of each service and shape, on keys that start with key.
// None of them changes the verdict on another.
func verdictsOnEachKindOfCall(ctx context.Context, conn *grpc.ClientConn, key string, lease clientv3.LeaseID) map[string]string {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	kv, leases, elections := pb.NewKVClient(conn), pb.NewLeaseClient(conn), v3electionpb.NewElectionClient(conn)
	maintenance, id := pb.NewMaintenanceClient(conn), int64(lease)
	read := &pb.RangeRequest{Key: []byte(key)}
	vote := []byte(key + "-vote")
	return map[string]string{
		"a serializable read": readVerdict(ctx, conn, key, ""),
		"Range":               verdictOf(kv.Range(ctx, read)),
		"RangeStream":         firstOf(kv.RangeStream(ctx, read)),
		"Put":                 verdictOf(kv.Put(ctx, &pb.PutRequest{Key: []byte(key), Lease: id})),
		"DeleteRange":         verdictOf(kv.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: []byte(key + "-absent")})),
		"Txn":                 verdictOf(kv.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestRange{RequestRange: read}}}})),
		"Watch":               watchVerdict(ctx, conn, key, ""),
		"LeaseGrant":          verdictOf(leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 600})),
		"LeaseKeepAlive":      renewVerdict(ctx, conn, lease),
		"LeaseTimeToLive":     verdictOf(leases.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id, Keys: true})),
		"Lock":                verdictOf(v3lockpb.NewLockClient(conn).Lock(ctx, &v3lockpb.LockRequest{Name: []byte(key + "-lock"), Lease: id})),
		"Campaign":            verdictOf(elections.Campaign(ctx, &v3electionpb.CampaignRequest{Name: vote, Lease: id})),
		"Observe":             firstOf(elections.Observe(ctx, &v3electionpb.LeaderRequest{Name: vote})),
		"MemberList":          verdictOf(pb.NewClusterClient(conn).MemberList(ctx, &pb.MemberListRequest{})),
		"Status":              verdictOf(maintenance.Status(ctx, &pb.StatusRequest{})),
		"HashKV":              verdictOf(maintenance.HashKV(ctx, &pb.HashKVRequest{})),
		"Snapshot":            firstOf(maintenance.Snapshot(ctx, &pb.SnapshotRequest{})),
		"UserList":            verdictOf(pb.NewAuthClient(conn).UserList(ctx, &pb.AuthUserListRequest{})),
	}
}
