package call

import (
	"maps"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// A Shape says which sides of a call send more than one message.
type Shape uint8

// The shapes.
const (
	Unary Shape = iota
	ServerStream
	Duplex
)

// A Trait is a fact about a method. One that has none changes the cluster, and only a handler
// without restrictions offers it.
type Trait uint16

// The traits.
const (
	// Harmless methods change nothing, or their request says whether they do.
	Harmless Trait = 1 << iota
	// ReadOnly methods are offered by a read_only handler, as long as they change nothing.
	ReadOnly
	// Confined methods show and change nothing outside a namespace, once their keys are moved into it.
	Confined
	// Keys methods act on the keys in their request, and on nothing else. etcd always checks the
	// caller's rights for them.
	Keys
	// TakesLease methods have a lease's ID in their request.
	TakesLease
	// Large methods have replies that can grow with the keyspace. Others hold one value at most.
	Large
	// Waits methods last for as long as somebody else holds a lock.
	Waits
	// Vital methods are never limited, as refusing one would cost a lease or fail a health check.
	Vital
	// Local methods are about the member that gets them.
	Local
	// ChangesRights methods change what users may do.
	ChangesRights
	// Opaque methods have lists of any length in their request, which no stage needs decoded.
	Opaque

	reading = Harmless | ReadOnly
)

// byPath is the table, with a row for each RPC of etcd's API. walk finds the keys of their requests.
var byPath = describe(map[string]Trait{
	pb.KV_Range_FullMethodName:       reading | Confined | Keys | Large,
	pb.KV_RangeStream_FullMethodName: reading | Confined | Keys | Large,
	pb.KV_Txn_FullMethodName:         reading | Confined | Keys | Large | TakesLease,
	pb.KV_Put_FullMethodName:         Confined | Keys | TakesLease,
	pb.KV_DeleteRange_FullMethodName: Confined | Keys | Large,
	pb.KV_Compact_FullMethodName:     0,
	pb.Watch_Watch_FullMethodName:    reading | Confined | Keys,

	pb.Lease_LeaseGrant_FullMethodName:      Confined,
	pb.Lease_LeaseRevoke_FullMethodName:     Confined | TakesLease,
	pb.Lease_LeaseKeepAlive_FullMethodName:  Harmless | Confined | TakesLease | Vital,
	pb.Lease_LeaseTimeToLive_FullMethodName: reading | Confined | TakesLease | Large,
	pb.Lease_LeaseLeases_FullMethodName:     reading | Confined | Large,

	v3lockpb.Lock_Lock_FullMethodName:             Confined | TakesLease | Waits,
	v3lockpb.Lock_Unlock_FullMethodName:           Confined,
	v3electionpb.Election_Campaign_FullMethodName: Confined | TakesLease | Waits,
	v3electionpb.Election_Proclaim_FullMethodName: Confined | TakesLease,
	v3electionpb.Election_Resign_FullMethodName:   Confined | TakesLease,
	v3electionpb.Election_Leader_FullMethodName:   Harmless | Confined,
	v3electionpb.Election_Observe_FullMethodName:  Harmless | Confined,

	pb.Cluster_MemberList_FullMethodName:    reading | Confined,
	pb.Cluster_MemberAdd_FullMethodName:     Opaque,
	pb.Cluster_MemberUpdate_FullMethodName:  Opaque,
	pb.Cluster_MemberRemove_FullMethodName:  0,
	pb.Cluster_MemberPromote_FullMethodName: 0,

	pb.Maintenance_Status_FullMethodName:     reading | Confined,
	pb.Maintenance_Alarm_FullMethodName:      reading | Confined,
	pb.Maintenance_Hash_FullMethodName:       reading | Local,
	pb.Maintenance_HashKV_FullMethodName:     reading | Local,
	pb.Maintenance_Defragment_FullMethodName: Local,
	pb.Maintenance_Snapshot_FullMethodName:   Harmless,
	pb.Maintenance_MoveLeader_FullMethodName: 0,
	pb.Maintenance_Downgrade_FullMethodName:  0,

	pb.Auth_Authenticate_FullMethodName:         reading | Confined,
	pb.Auth_AuthStatus_FullMethodName:           reading | Confined,
	pb.Auth_UserGet_FullMethodName:              reading,
	pb.Auth_UserList_FullMethodName:             reading,
	pb.Auth_RoleGet_FullMethodName:              reading,
	pb.Auth_RoleList_FullMethodName:             reading,
	pb.Auth_AuthEnable_FullMethodName:           ChangesRights,
	pb.Auth_AuthDisable_FullMethodName:          ChangesRights,
	pb.Auth_UserAdd_FullMethodName:              ChangesRights,
	pb.Auth_UserDelete_FullMethodName:           ChangesRights,
	pb.Auth_UserChangePassword_FullMethodName:   ChangesRights,
	pb.Auth_UserGrantRole_FullMethodName:        ChangesRights,
	pb.Auth_UserRevokeRole_FullMethodName:       ChangesRights,
	pb.Auth_RoleAdd_FullMethodName:              ChangesRights,
	pb.Auth_RoleDelete_FullMethodName:           ChangesRights,
	pb.Auth_RoleGrantPermission_FullMethodName:  ChangesRights,
	pb.Auth_RoleRevokePermission_FullMethodName: ChangesRights,

	healthpb.Health_Check_FullMethodName: reading | Confined | Vital,
	healthpb.Health_List_FullMethodName:  reading | Confined | Vital,
	healthpb.Health_Watch_FullMethodName: reading | Confined | Vital,
})

// Other stands for a method that a later etcd has added. Duplex can carry any shape.
var Other = &Method{Name: "other", Shape: Duplex}

// All has the rows, and Other.
var All = append(slices.Collect(maps.Values(byPath)), Other)

// A Method is a row of the table.
type Method struct {
	// Path is such as "/etcdserverpb.KV/Range", and Name such as "KV/Range".
	Path, Name        string
	Shape             Shape
	Request, Response protoreflect.MessageType
	traits            Trait
}

// Has reports whether the method has a trait.
func (m *Method) Has(trait Trait) bool { return m.traits&trait != 0 }

// Of reports whether the method is one of a service's, such as "Auth".
func (m *Method) Of(service string) bool { return strings.HasPrefix(m.Name, service+"/") }

// Lookup also reports whether a path is etcd's at all.
func Lookup(path string) (*Method, bool) {
	if m, ok := byPath[path]; ok {
		return m, true
	}
	pkg, _, _ := strings.Cut(path, ".")
	return Other, pkg == "/etcdserverpb" || pkg == "/v3lockpb" || pkg == "/v3electionpb"
}

// describe fills in what the descriptors say of each method.
func describe(traits map[string]Trait) map[string]*Method {
	all := map[string]*Method{}
	for path := range traits {
		name := protoreflect.FullName(strings.ReplaceAll(path[1:], "/", "."))
		d := must(protoregistry.GlobalFiles.FindDescriptorByName(name)).(protoreflect.MethodDescriptor)
		m := &Method{
			Path: path, Name: string(d.Parent().Name() + "/" + d.Name()), traits: traits[path],
			Request:  must(protoregistry.GlobalTypes.FindMessageByName(d.Input().FullName())),
			Response: must(protoregistry.GlobalTypes.FindMessageByName(d.Output().FullName())),
		}
		if d.IsStreamingClient() {
			m.Shape = Duplex
		} else if d.IsStreamingServer() {
			m.Shape = ServerStream
		}
		all[path] = m
	}
	return all
}

// must is for descriptors that are compiled in.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
