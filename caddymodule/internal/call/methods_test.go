package call

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

func TestTheTableHasEveryMethodOfEtcdsAPI(t *testing.T) {
	found := 0
	for _, pkg := range []protoreflect.FullName{"etcdserverpb", "v3lockpb", "v3electionpb", "grpc.health.v1"} {
		protoregistry.GlobalFiles.RangeFilesByPackage(pkg, func(file protoreflect.FileDescriptor) bool {
			for i := range file.Services().Len() {
				service := file.Services().Get(i)
				for j := range service.Methods().Len() {
					path := "/" + string(service.FullName()) + "/" + string(service.Methods().Get(j).Name())
					require.Contains(t, byPath, path, "give it a row, with its traits")
					found++
				}
			}
			return true
		})
	}
	require.Len(t, byPath, found)
}

func TestAMethodThatTheTableLacksIsEtcdsOnlyInItsPackages(t *testing.T) {
	m, ours := Lookup("/etcdserverpb.KV/Later")
	require.True(t, ours)
	require.Same(t, Other, m)
	require.False(t, m.Has(Harmless|ReadOnly|Confined))

	_, ours = Lookup("/shop.Cart/Add")
	require.False(t, ours)
}

// fill gives every bytes field of a message its own name as the value, and every lease the ID 7. Of
// a oneof it sets the first field.
func fill(m protoreflect.Message) (keys []string, leases int) {
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		name := string(field.Name())
		switch {
		case field.IsList() || field.ContainingOneof() != nil:
		case field.Message() != nil:
			more, moreLeases := fill(m.Mutable(field).Message())
			keys, leases = append(keys, more...), leases+moreLeases
		case field.Kind() == protoreflect.BytesKind && name != "value":
			m.Set(field, protoreflect.ValueOfBytes([]byte(name)))
			keys = append(keys, name)
		case name == "lease" || name == "ID":
			m.Set(field, protoreflect.ValueOfInt64(7))
			leases++
		}
	}
	return keys, leases
}

func TestTheWalkerFindsEveryKeyAndLeaseOfAMethodThatANamespaceOffers(t *testing.T) {
	for _, m := range All {
		if !m.Has(Confined) || m.Shape == Duplex || m.Path == pb.Lease_LeaseGrant_FullMethodName {
			continue
		}
		req := m.Request.New()
		keys, leases := fill(req)
		require.Equal(t, leases > 0 || m.Name == "KV/Txn", m.Has(TakesLease), m.Name)
		var moved []string
		for touch := range Touches(req.Interface()) {
			touch.moveInto("/ns/")
			for _, key := range [][]byte{touch.Key(), touch.End()} {
				if name, prefixed := strings.CutPrefix(string(key), "/ns/"); prefixed {
					moved = append(moved, name)
				}
			}
			if touch.Lease != nil {
				leases--
			}
		}
		require.ElementsMatch(t, keys, moved, m.Name)
		require.Zero(t, leases, m.Name)
	}
}

func TestTheWalkerGoesThroughBothBranchesOfNestedTransactions(t *testing.T) {
	del := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte("c")}}}
	inner := &pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("b")}}, Failure: []*pb.RequestOp{del}}
	txn := &pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("a")}}, Success: []*pb.RequestOp{{}, {Request: &pb.RequestOp_RequestTxn{RequestTxn: inner}}}}

	touches := slices.Collect(Touches(txn))
	require.Len(t, touches, 3)
	require.Equal(t, []Action{Compares, Compares, Deletes}, []Action{touches[0].Action, touches[1].Action, touches[2].Action})
	require.Equal(t, "c", string(touches[2].Key()))
	require.True(t, writes(txn))
}
