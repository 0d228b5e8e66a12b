# Runs scripts as on Windows, with stand-ins for its Storage module.
#
# The file holds a list of calls. Each has a script, its arguments, and the
# disks, partitions and volumes that it finds. A disk's Path is a plain file.
param([string] $Calls)

function Get-Disk($Number) {
    $call.disks | Where-Object { $null -eq $Number -or $_.Number -eq $Number }
}
function Get-Volume { $call.volumes }
function Get-Partition { $call.partitions }
function Set-Disk($Number, $IsOffline, $IsReadOnly) {
    $changes.Add("Set-Disk $Number $(@($PSBoundParameters.Keys)[1])")
}
function Initialize-Disk($Number, $PartitionStyle) {
    $changes.Add("Initialize-Disk $Number $PartitionStyle")
    $call.partitions += @{
        DiskNumber = $Number; PartitionNumber = 1; Type = 'Reserved'
    }
}
function New-Partition($DiskNumber, [switch] $UseMaximumSize) {
    $changes.Add("New-Partition $DiskNumber")
    $new = @{ DiskNumber = $DiskNumber; PartitionNumber = 2; Type = 'Basic' }
    $call.partitions += $new
    $new
}
function Format-Volume($Partition, $FileSystem, [switch] $Confirm) {
    $which = $Partition.DiskNumber, $Partition.PartitionNumber
    $changes.Add("Format-Volume $which $FileSystem")
}
function Set-Partition($DiskNumber, $PartitionNumber, $NewDriveLetter) {
    $changes.Add("Set-Partition $DiskNumber $PartitionNumber $NewDriveLetter")
}
function Add-PartitionAccessPath($DiskNumber, $PartitionNumber, $AccessPath) {
    $which = $DiskNumber, $PartitionNumber
    $changes.Add("Add-PartitionAccessPath $which $AccessPath")
}

$all = Get-Content -Raw $Calls | ConvertFrom-Json -AsHashtable
$results = foreach ($call in $all) {
    $changes = [Collections.Generic.List[string]]::new()
    $errors = [IO.StringWriter]::new()
    [Console]::SetError($errors)
    # The mark keeps ConvertFrom-Json from making a date of a word.
    $words = @($call.words | ForEach-Object { $_.Substring(1) })
    $options = $call.options
    $out = & $call.script @words @options
    @{
        code = $LASTEXITCODE; out = $out -join "`n"; err = "$errors"
        changes = $changes
    }
}
ConvertTo-Json -InputObject @($results) -Depth 4 -EscapeHandling EscapeNonAscii
