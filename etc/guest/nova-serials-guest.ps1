# SPDX-License-Identifier: Apache-2.0
# This file is copied into guests on its own. It has to run on Windows
# PowerShell 5.1, which reads it in the local code page: keep it ASCII.

<#
.SYNOPSIS
Find the disks of an OpenStack guest by their device tags.

.DESCRIPTION
"list" shows each disk with its serial and tags.

"resolve TAG" prints the disk's number, as Get-Disk takes it. It exits with 1
unless exactly one attached disk has the tag.

"mount TAG PATH" brings the disk online, and gives its one partition a drive
letter or a folder. A disk that holds nothing but zeros is formatted with NTFS,
and no other is. Needs an administrator.

.PARAMETER Metadata
Where to read the tags: a URL, a meta_data.json, the root of a config drive, or
the word "config-drive". Of several, the first that answers is used. The
default is NOVA_SERIALS_METADATA, or the metadata service and then the config
drive.

.PARAMETER Timeout
How many seconds to wait for a URL.

.PARAMETER Format
How to print the list: "table" or "json".

.EXAMPLE
.\nova-serials-guest.ps1 mount scratch S:
#>
[CmdletBinding(PositionalBinding = $false)]
param(
    [Parameter(Position = 0)] [string] $Command,
    [Parameter(Position = 1)] [string] $Tag,
    [Parameter(Position = 2)] [string] $Path,
    [string[]] $Metadata,
    [ValidateRange(0.001, 86400)] [double] $Timeout = 10,
    [ValidateSet('table', 'json')] [string] $Format = 'table'
)

$ErrorActionPreference = 'Stop'
# The storage commands belong to a module, which does not see that variable.
$PSDefaultParameterValues = @{ '*:ErrorAction' = 'Stop' }
$Document = 'openstack/latest/meta_data.json'
$Service = "http://169.254.169.254/$Document"
$MaxDocument = 4MB
# On virtio, SATA, IDE and USB, a serial is cut to this length.
$ShortSerial = 20

# Text

function Get-Printable([string] $Text) {
    [regex]::Replace($Text, '[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]', {
        '\u{0:x4}' -f [int] $args[0].Value[0]
    })
}

function Write-Problem([string] $Message) {
    # Unlike the console's own stream, this reaches a remote session too.
    $Host.UI.WriteErrorLine("nova-serials-guest: $(Get-Printable $Message)")
}

function Get-Sorted([string[]] $Texts) {
    if ($null -eq $Texts) { return }
    [Array]::Sort($Texts, [StringComparer]::Ordinal)
    $Texts
}

# PowerShell's own tables and operators ignore case, and tags do not.
function New-Index {
    , [Collections.Hashtable]::new([StringComparer]::Ordinal)
}

function Add-Pair($Index, [string] $Key, [string] $Value) {
    if (-not $Index.ContainsKey($Key)) {
        $Index[$Key] = [Collections.Generic.HashSet[string]]::new()
    }
    $null = $Index[$Key].Add($Value)
}

function Get-Values($Index, [string[]] $Keys) {
    $values = [Collections.Generic.HashSet[string]]::new()
    foreach ($key in $Keys) {
        if ($Index.ContainsKey($key)) { $values.UnionWith($Index[$key]) }
    }
    Get-Sorted @($values)
}

# The metadata

function Read-Url([uri] $Url) {
    Add-Type -AssemblyName System.Net.Http
    if ($Url.AbsolutePath -eq '/') { $Url = [uri]::new($Url, $Document) }
    # A proxy or a redirect could answer for another instance.
    $handler = [Net.Http.HttpClientHandler]::new()
    $handler.UseProxy = $false
    $handler.AllowAutoRedirect = $false
    $client = [Net.Http.HttpClient]::new($handler)
    try {
        $client.MaxResponseContentBufferSize = $MaxDocument
        $client.Timeout = [Threading.Timeout]::InfiniteTimeSpan
        $request = $client.GetAsync($Url)
        if (-not $request.Wait([int] ($Timeout * 1000))) {
            throw "no answer in $Timeout s"
        }
        $status = [int] $request.Result.StatusCode
        if ($status -ne 200) { throw "it answered with status $status" }
        , $request.Result.Content.ReadAsByteArrayAsync().Result
    } finally {
        $client.Dispose()
    }
}

function Read-File([string] $File) {
    if ([IO.Directory]::Exists($File)) {
        $File = [IO.Path]::Combine($File, [IO.Path]::Combine(
            [string[]] $Document.Split('/')))
    }
    if ([IO.FileInfo]::new($File).Length -gt $MaxDocument) {
        throw 'it is larger than 4 MiB'
    }
    , [IO.File]::ReadAllBytes($File)
}

function Find-ConfigDrive {
    $found = @(Get-Volume | Where-Object { $_.FileSystemLabel -eq 'config-2' })
    if ($found.Count -eq 0) { throw 'there is none' }
    if ($found.Count -gt 1) {
        throw "$($found.Count) volumes are all labelled config-2"
    }
    if ($found[0].DriveLetter) { "$($found[0].DriveLetter):\" }
    else { $found[0].Path }
}

function Read-Entries([byte[]] $Bytes) {
    # ConvertFrom-Json turns some tags into dates, and in 5.1 it refuses a
    # server that has two properties whose names differ only in case.
    Add-Type -AssemblyName System.Runtime.Serialization
    $xml = [xml]::new()
    $xml.PreserveWhitespace = $true
    try {
        $limits = [Xml.XmlDictionaryReaderQuotas]::new()
        [Xml.XmlDictionaryReaderQuotas]::Max.CopyTo($limits)
        $limits.MaxDepth = 100
        $factory = [Runtime.Serialization.Json.JsonReaderWriterFactory]
        $xml.Load($factory::CreateJsonReader($Bytes, $limits))
    } catch {
        throw 'it is not JSON'
    }
    if (-not $xml.HasChildNodes) { throw 'it is not JSON' }
    $devices = $xml.SelectSingleNode('/root/devices[@type="array"]')
    if ($null -eq $devices) {
        throw 'it has no list of "devices", as meta_data.json does'
    }
    foreach ($device in $devices.SelectNodes('item[type="disk"]')) {
        $serial = $device.SelectSingleNode('serial[@type="string"]')
        $tags = $device.SelectNodes('tags[@type="array"]/item[@type="string"]')
        [pscustomobject] @{
            Serial = "$($serial.InnerText)".ToLowerInvariant()
            Tags = @($tags | ForEach-Object { $_.InnerText } |
                Where-Object { $_.Length })
        }
    }
}

function Read-Metadata([string[]] $Sources) {
    $failures = @()
    foreach ($source in $Sources) {
        if ($source -match '^\w+://.*@') {
            throw 'Give -Metadata a URL without a user or a password.'
        }
        try {
            if ($source -eq 'config-drive') {
                $bytes = Read-File (Find-ConfigDrive)
            } elseif ($source -match '^https?://') {
                $bytes = Read-Url $source
            } else {
                $bytes = Read-File (Convert-Path -LiteralPath $source)
            }
            return Read-Entries $bytes
        } catch {
            $cause = $_.Exception.GetBaseException().Message
            $failures += "${source}: $cause"
        }
    }
    throw ("Cannot read the metadata ($($failures -join '; ')). " +
        'Try again, or name a source with -Metadata.')
}

# Matching it with the disks

function Get-Serial($Disk) {
    "$($Disk.SerialNumber)".Trim([char[]] " `n`0")
}

# Returns the serials of an index that are equal to one, or are cut from it.
function Get-Cuts([string] $Whole, $Index) {
    $shortest = [Math]::Max(1, [Math]::Min($ShortSerial, $Whole.Length))
    # No bus shows a longer serial.
    $longest = [Math]::Min(255, $Whole.Length)
    for ($length = $shortest; $length -le $longest; $length++) {
        $cut = $Whole.Substring(0, $length)
        if ($Index.ContainsKey($cut)) { $cut }
    }
}

function Get-Matches($Entries, $Disks) {
    $m = @{}
    foreach ($name in 'Serials', 'Tags', 'Numbers', 'Shown', 'Listed') {
        $m[$name] = New-Index
    }
    $listed = New-Index
    foreach ($entry in $Entries) {
        $listed[$entry.Serial] = $true
        foreach ($name in $entry.Tags) {
            Add-Pair $m.Serials $name $entry.Serial
            Add-Pair $m.Tags $entry.Serial $name
        }
    }
    foreach ($disk in $Disks) {
        Add-Pair $m.Numbers (Get-Serial $disk).ToLowerInvariant() $disk.Number
    }
    # Either side may be the cut one: a config drive is not rewritten when a
    # USB disk's serial changes its length. get_Keys is safe from a tag "Keys".
    foreach ($serial in $listed.get_Keys()) {
        foreach ($shown in Get-Cuts $serial $m.Numbers) {
            Add-Pair $m.Shown $serial $shown
            Add-Pair $m.Listed $shown $serial
        }
    }
    foreach ($shown in $m.Numbers.get_Keys()) {
        foreach ($serial in Get-Cuts $shown $listed) {
            Add-Pair $m.Shown $serial $shown
            Add-Pair $m.Listed $shown $serial
        }
    }
    $m
}

function Resolve-Tag($M, [string] $Name) {
    $serials = @(Get-Values $M.Serials $Name)
    if ($serials.Count -eq 0) {
        $known = (Get-Sorted @($M.Serials.get_Keys())) -join ', '
        if (-not $known) { $known = 'none' }
        throw "No disk has the tag `"$Name`". Known tags: $known."
    }
    if ($serials.Count -gt 1) {
        $names = (Get-Sorted ($serials -replace '^$', 'no serial')) -join ', '
        throw ("The tag `"$Name`" is on $($serials.Count) disks ($names): " +
            'give each a tag of its own.')
    }
    if (-not $serials[0]) {
        throw ("The disk with the tag `"$Name`" has no serial: " +
            "ask the cloud's operator to give it one.")
    }
    $shown = @(Get-Values $M.Shown $serials)
    $numbers = @(Get-Values $M.Numbers $shown)
    if ($numbers.Count -eq 0) {
        throw ("The disk with the tag `"$Name`" (serial $serials) is not " +
            'attached.')
    }
    $rivals = @(Get-Values $M.Listed $shown)
    if ($numbers.Count -gt 1 -or $rivals.Count -gt 1) {
        throw ("The serial of the tag `"$Name`" is ambiguous: disk " +
            "$($numbers -join ', ') could be $($rivals -join ', '). " +
            'Detach one of the disks.')
    }
    [int] $numbers[0]
}

function Get-Row($M, $Disk) {
    $serial = Get-Serial $Disk
    $tags = @()
    $listed = @(Get-Values $M.Listed $serial.ToLowerInvariant())
    $numbers = @(Get-Values $M.Numbers @(Get-Values $M.Shown $listed))
    if ($listed.Count -eq 1 -and $numbers.Count -eq 1) {
        $serial = $listed[0]
        $tags = @(Get-Values $M.Tags $serial)
    }
    if (-not $serial) { $serial = $null }
    [pscustomobject] @{ number = $Disk.Number; serial = $serial; tags = $tags }
}

function Show-List($M, $Disks) {
    $rows = @($Disks | ForEach-Object { Get-Row $M $_ })
    if ($Format -eq 'json') {
        ConvertTo-Json -InputObject $rows -Depth 3
    } else {
        $layout = '{0,-6} {1,-36} {2}'
        $layout -f 'NUMBER', 'SERIAL', 'TAGS'
        foreach ($row in $rows) {
            $cells = "$($row.number)", "$($row.serial)", ($row.tags -join ',')
            Get-Printable ($layout -f ($cells -replace '^$', '-'))
        }
    }
    foreach ($name in Get-Sorted @($M.Serials.get_Keys())) {
        try { $null = Resolve-Tag $M $name } catch { Write-Problem $_ }
    }
}

# Mounting

# Windows calls a disk RAW whenever it knows no partition table on it, as with
# Linux's file systems. So only reading it all shows that it holds no data.
function Test-Blank($Disk) {
    Add-Type -TypeDefinition @'
using System;
using System.IO;
using System.Runtime.InteropServices;
using Microsoft.Win32.SafeHandles;

public static class NovaSerialsDisk {
    [DllImport("kernel32", CharSet = CharSet.Unicode, SetLastError = true)]
    static extern SafeFileHandle CreateFile(string path, uint access,
        FileShare share, IntPtr security, FileMode mode, uint flags,
        IntPtr template);

    static FileStream Open(string path) {
        if (!path.StartsWith(@"\\")) return File.OpenRead(path);
        // The .NET Framework opens no device by its name.
        const uint GenericRead = 0x80000000;
        SafeFileHandle handle = CreateFile(path, GenericRead,
            FileShare.ReadWrite, IntPtr.Zero, FileMode.Open, 0, IntPtr.Zero);
        if (handle.IsInvalid)
            Marshal.ThrowExceptionForHR(Marshal.GetHRForLastWin32Error());
        return new FileStream(handle, FileAccess.Read);
    }

    public static bool IsBlank(string path, long size) {
        byte[] chunk = new byte[1 << 20];
        using (FileStream disk = Open(path)) {
            for (long left = size; left > 0; ) {
                int count = disk.Read(
                    chunk, 0, (int) Math.Min(chunk.Length, left));
                if (count == 0) throw new EndOfStreamException();
                for (int i = 0; i < count; i++)
                    if (chunk[i] != 0) return false;
                left -= count;
            }
        }
        return size > 0;
    }
}
'@
    [NovaSerialsDisk]::IsBlank($Disk.Path, $Disk.Size)
}

function Mount-Disk([int] $Number) {
    $disk = Get-Disk -Number $Number
    if ($disk.IsBoot -or $disk.IsSystem) {
        throw "Windows runs from the disk `"$Tag`": name another tag."
    }
    # Windows Server leaves some new disks offline and read-only.
    if ($disk.IsOffline) {
        Set-Disk -Number $Number -IsOffline $false
        Set-Disk -Number $Number -IsReadOnly $false
        $disk = Get-Disk -Number $Number
    }
    if ($disk.PartitionStyle -eq 'RAW') {
        if (-not (Test-Blank $disk)) {
            throw ("The disk `"$Tag`" holds data that Windows cannot mount. " +
                "If you do not need it, initialize and format disk $Number.")
        }
        Initialize-Disk -Number $Number -PartitionStyle GPT
        $new = New-Partition -DiskNumber $Number -UseMaximumSize
        $null = Format-Volume -Partition $new -FileSystem NTFS -Confirm:$false
    }
    # With -DiskNumber, a disk that has no partition would be an error.
    $all = @(Get-Partition)
    $partitions = @($all | Where-Object {
        $_.DiskNumber -eq $Number -and
            $_.Type -notin 'Reserved', 'System', 'Recovery'
    })
    if ($partitions.Count -ne 1) {
        throw ("The disk `"$Tag`" has $($partitions.Count) partitions for " +
            "data, not one: set disk $Number up in Disk Management.")
    }
    $target = $Path.TrimEnd('\') + '\'
    if ($partitions[0].AccessPaths -contains $target) { return }
    if ($all | Where-Object { $_.AccessPaths -contains $target }) {
        throw "Another disk is on ${Path}: choose another path."
    }
    $which = @{
        DiskNumber = $Number
        PartitionNumber = $partitions[0].PartitionNumber
    }
    if ($target.Length -eq 3) {
        Set-Partition @which -NewDriveLetter $target[0]
    } else {
        $null = [IO.Directory]::CreateDirectory($target)
        Add-PartitionAccessPath @which -AccessPath $target
    }
}

$usable = switch ($Command) {
    'list' { -not $Tag -and -not $Path }
    'resolve' { $Tag -and -not $Path }
    'mount' { $Tag -and $Path -match '^[a-z]:(\\[^\\/:*?"<>|]+)*\\?$' }
}
if (-not $usable) {
    Write-Problem ('Give "list", "resolve TAG" or "mount TAG PATH", with a ' +
        'path such as S: or C:\scratch. Get-Help tells more.')
    exit 2
}
try {
    if (-not $Metadata) { $Metadata = -split "$env:NOVA_SERIALS_METADATA" }
    if (-not $Metadata) { $Metadata = $Service, 'config-drive' }
    $entries = @(Read-Metadata $Metadata)
    $disks = @(Get-Disk | Where-Object { $null -ne $_.Number } |
        Sort-Object Number)
    $found = Get-Matches $entries $disks
    switch ($Command) {
        'list' { Show-List $found $disks }
        'resolve' { Resolve-Tag $found $Tag }
        'mount' { Mount-Disk (Resolve-Tag $found $Tag) }
    }
} catch {
    Write-Problem $_.Exception.GetBaseException().Message
    exit 1
}
exit 0
